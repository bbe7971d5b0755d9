// Calls to the router, and the form that asks for its API key.

let key = recall("key") ?? "";

// An error that it throws has the response's `status`, and in `param` the field at fault.
async function call(path, options) {
  const sentKey = key;
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(BASE + path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const { status } = response;
  if (status === 401 && sentKey === key) askForKey(key && "The server refused that key.");
  const { message, param } = (await response.json().catch(() => null))?.error ?? {};
  throw Object.assign(new Error(message ?? `The server answered with status ${status}.`), { status, param });
}

const fetchStatus = async () => (await call("status", { signal: AbortSignal.timeout(10000) })).json();

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection ended before the answer did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
}

// The form takes the focus only as it opens, and never from someone who has begun to write.
function askForKey(problem) {
  const wasOpen = !$("#unlock").hidden;
  if (problem) $("#key-problem").textContent = problem;
  $("#unlock").hidden = false;
  const isIdle = document.activeElement.matches("body, #question") && !$("#question").value;
  if (!wasOpen && isIdle) $("#key").focus();
}

// The form stays until the server has accepted the key.
$("#unlock").onsubmit = async (event) => {
  event.preventDefault();
  const typed = $("#key").value.trim();
  if (/[^ -~]/.test(typed)) return askForKey("A key holds only printable ASCII.");
  remember("key", (key = typed));
  $("#key-problem").textContent = "";
  $("#key-check").textContent = "Checking…";
  const failure = await fetchStatus().then(() => null, (error) => error);
  if (key !== typed) return; // Another key has been tried since.
  $("#key-check").textContent = "";
  const hasFocus = $("#unlock").contains(document.activeElement);
  if (!failure) {
    $("#unlock").hidden = true;
    if (hasFocus) $("#question").focus();
  } else if (failure.status !== 401) {
    askForKey(failure.message);
  } else if (hasFocus && $("#key").value.trim() === typed) {
    $("#key").select();
  }
};
