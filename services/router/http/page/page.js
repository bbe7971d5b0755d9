const $ = (selector, within = document) => within.querySelector(selector);
const fromTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);
const sum = (items, of) => items.reduce((total, item) => total + Number(of(item) ?? 0), 0);
const BASE = location.origin + location.pathname.replace(/\/?$/, "/");
const CHART_POINTS = 60;

// The key lasts as long as the tab. A browser may forbid even that.
let key = "";
try { key = sessionStorage.getItem(BASE) ?? ""; } catch {}

async function call(path, options) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(BASE + path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) askForKey(key && "The server refused that key.");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

function askForKey(problem) {
  $("#key-problem").textContent = problem;
  $("#unlock").hidden = false;
  $("#key").select();
}

$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  const typed = $("#key").value.trim();
  if (/[^ -~]/.test(typed)) return askForKey("A key holds only printable ASCII.");
  key = typed;
  try { sessionStorage.setItem(BASE, key); } catch {}
  $("#unlock").hidden = true;
  $("#question").focus();
};

// The fleet.

const rates = Array(CHART_POINTS).fill(0);
let lastLook = null;

function showState(element, state) {
  if (element.dataset.state !== state) element.textContent = element.dataset.state = state;
}

function describePeer({ address, state, problem, load, answers, weights, source }) {
  const item = fromTemplate("#peer");
  $(".address", item).textContent = address;
  showState($(".state", item), state);
  let note = answers ? `${answers} running` : "";
  if (load?.total_blocks) {
    const used = load.used_blocks / load.total_blocks;
    Object.assign($("progress", item), { hidden: false, value: used });
    note = `${load.running} running · ${load.waiting} waiting · cache ${Math.round(100 * used)}%`;
  }
  $(".note:last-child", item).textContent = problem || note;
  Object.assign($(".weights", item), { hidden: !weights, textContent: `${weights.slice(0, 8)} ${source}` });
  return item;
}

function showModels(names) {
  const select = $("#model");
  if (!names.length || names.join("\n") === [...select.options].map((option) => option.value).join("\n")) return;
  const chosen = select.value;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  select.hidden = false;
}

function showRate(tokens) {
  const now = performance.now();
  if (lastLook) {
    const rate = Math.max(0, (1000 * (tokens - lastLook.tokens)) / (now - lastLook.now));
    $("#rate").textContent = Math.round(rate).toLocaleString();
    rates.push(rate);
    rates.shift();
  }
  lastLook = { tokens, now };
  const top = Math.max(1, ...rates);
  const points = rates.map((rate, x) => `${x},${40 - (40 * rate) / top}`).join(" ");
  $("#chart polyline").setAttribute("points", points);
  $("#chart polygon").setAttribute("points", `0,40 ${points} ${CHART_POINTS - 1},40`);
}

function showFleet({ ready, models, workers, tokenizers }) {
  showState($("#state"), ready ? "ready" : "not ready");
  showModels(models.map((model) => model.names[0]));
  showRate(sum(models, (model) => model.generated_tokens));
  $("#running").textContent = sum(workers, (worker) => worker.load?.running);
  $("#queued").textContent = sum(models, (model) => model.queued) + sum(workers, (worker) => worker.load?.waiting);
  $("#workers").replaceChildren(...workers.map(describePeer));
  $("#tokenizers").replaceChildren(...tokenizers.map(describePeer));
}

async function watchFleet() {
  try {
    if (!document.hidden && $("#unlock").hidden) {
      showFleet(await (await call("status", { signal: AbortSignal.timeout(10000) })).json());
    }
  } catch {
    showState($("#state"), $("#unlock").hidden ? "unreachable" : "locked");
    for (const list of ["#workers", "#tokenizers"]) $(list).replaceChildren();
    for (const figure of ["#rate", "#running", "#queued"]) $(figure).textContent = "–";
    lastLook = null;
  }
  setTimeout(watchFleet, 1000);
}

// The conversation.

let turns = [];
let answering = null;
let following = true; // Unless the reader has scrolled up.
let scrolling = false;

function follow() {
  if (scrolling) return;
  scrolling = true;
  requestAnimationFrame(() => {
    scrolling = false;
    if (following) $("#log").scrollTop = $("#log").scrollHeight;
  });
}

let lastTop = 0;
$("#log").onscroll = ({ target: log }) => {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 8) following = true;
  else if (log.scrollTop < lastTop) following = false;
  lastTop = log.scrollTop;
};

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

function requestFor(messages) {
  const number = (selector) => ($(selector).value === "" ? undefined : $(selector).valueAsNumber);
  const system = $("#system").value.trim();
  return JSON.stringify({
    model: $("#model").value || undefined,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: number("#temperature"),
    max_tokens: number("#max-tokens"),
    stream: true,
    stream_options: { include_usage: true },
  });
}

// Blank lines at the start, which models write around their reasoning, are not shown.
function append(element, text) {
  if (text && !element.firstChild) text = text.replace(/^\n+/, "");
  if (!text) return;
  if (element.firstChild) element.firstChild.appendData(text);
  else element.append(text);
}

async function answer(messages, view, signal) {
  const started = performance.now();
  const notes = [];
  for await (const event of events(await call("v1/chat/completions", { method: "POST", body: requestFor(messages), signal }))) {
    if (event.error) throw new Error(event.error.message);
    const { delta = {}, finish_reason } = event.choices[0] ?? {};
    append($(".reasoning", view), delta.reasoning);
    append($(".text", view), delta.content);
    $("details", view).hidden = !$(".reasoning", view).firstChild;
    if (finish_reason === "length") notes.push("Cut off at the token limit");
    if (event.usage) {
      const tokens = event.usage.completion_tokens;
      notes.push(`${tokens} token${tokens === 1 ? "" : "s"} in ${((performance.now() - started) / 1000).toFixed(1)} s`);
    }
    follow();
  }
  $(".note", view).textContent = notes.join(" · ");
}

function setAnswering(controller, view) {
  answering = controller;
  view.setAttribute("aria-busy", Boolean(controller));
  $("#send").hidden = Boolean(controller);
  $("#stop").hidden = !controller;
  follow();
}

$("#ask").onsubmit = async (event) => {
  event.preventDefault();
  const content = $("#question").value;
  if (answering || !content.trim()) return;
  const [conversation, question, view] = [turns, { role: "user", content }, fromTemplate("#answer")];
  $("#log").append(Object.assign(document.createElement("p"), { className: "user", dir: "auto", textContent: content }), view);
  $("#question").value = "";
  following = true;
  setAnswering(new AbortController(), view);
  try {
    await answer([...conversation, question], view, answering.signal).catch((error) => {
      if (!answering.signal.aborted) throw error;
      $(".note", view).textContent = "Stopped";
    });
    const text = $(".text", view).textContent;
    if (text) conversation.push(question, { role: "assistant", content: text }); // Some templates refuse an empty turn.
  } catch (error) {
    $(".error", view).textContent = error.message;
    $("#question").value ||= content; // The turn is left out of the conversation, and can be sent again.
  }
  setAnswering(null, view);
};

$("#question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#ask").requestSubmit();
};
$("#stop").onclick = () => answering?.abort();
$("#clear").onclick = () => {
  answering?.abort();
  turns = [];
  $("#log").replaceChildren();
  $("#question").focus();
};

watchFleet();
