// Finding and making elements. Text only ever enters the page as text nodes.

const $ = (selector, within = document) => within.querySelector(selector);
const fromTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);

function element(tag, children = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

// Replacing a text would undo the reader's selection in it, so a selected one waits for a later call.
function setText(target, text) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(target, true);
  if (target.textContent !== text && !isSelected) target.textContent = text;
}
