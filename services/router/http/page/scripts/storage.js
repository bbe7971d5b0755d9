// What outlasts a reload. It is kept for as long as the tab is, and only if the browser allows that and has room.

const BASE = location.origin + location.pathname.replace(/\/?$/, "/");

function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(BASE + name));
  } catch {
    return null;
  }
}

function remember(name, value) {
  try {
    sessionStorage.removeItem(BASE + name); // If the new value does not fit, the old one must not come back.
    sessionStorage.setItem(BASE + name, JSON.stringify(value));
  } catch {}
}

function setField(field, value) {
  field.value = value;
  remember(field.id, value);
}

for (const field of document.querySelectorAll("#question, #settings :is(input, textarea)")) {
  field.value = recall(field.id) ?? field.value;
  field.addEventListener("input", () => remember(field.id, field.value));
}
