// The conversation. The exchanges on the screen are exactly those that are sent. A question that gets no answer goes
// back into the message box, and leaves a notice in its place until the next one is sent.

let exchanges = [];
let answering = null; // The AbortController of the answer under way.

const numberIn = (selector) => ($(selector).value === "" ? undefined : $(selector).valueAsNumber);
const hasAnswer = (exchange) => exchange.text.trim() !== "";
const newerHalf = (items) => items.slice(Math.ceil(items.length / 2));
const save = () => remember("conversation", exchanges);

const REMEDIES = {
  clearMaxTokens: ["Clear Max tokens and send", () => setField($("#max-tokens"), "")],
  dropOldest: ["Remove the older half and send", () => showConversation(newerHalf(exchanges))],
  startOver: ["Send in a new chat", () => showConversation([])],
};

function showConversation(kept) {
  exchanges = kept;
  $("#log").replaceChildren();
  for (const exchange of exchanges) {
    const view = showExchange(exchange);
    if (!hasAnswer(exchange)) takeBack(exchange, view, []);
  }
  save();
}

// Some chat templates refuse an empty answer, so a question without one cannot stay in the conversation.
function takeBack(exchange, view, remedies) {
  exchanges = exchanges.filter((each) => each !== exchange);
  setField($("#question"), [exchange.question, $("#question").value].filter(Boolean).join("\n\n"));
  $(".user", view).remove();
  view.classList.add("unsent");
  const cause = exchange.error ? "" : exchange.note.replace(/\.?$/, ". ");
  $(".assistant > .note", view).textContent = `${cause}Your message got no answer, so it is back in the box.`;
  for (const [label, apply] of remedies.map((name) => REMEDIES[name])) {
    const onclick = () => {
      apply();
      $("#ask").requestSubmit();
    };
    $(".remedies", view).append(element("button", [label], { type: "button", onclick }));
  }
  follow();
}

function requestFor(maxTokens) {
  const system = $("#system").value.trim();
  const turns = exchanges.flatMap(({ question, text, reasoning }) => [
    { role: "user", content: question },
    { role: "assistant", content: text, reasoning: reasoning || undefined },
  ]);
  return JSON.stringify({
    model: $("#model").value || undefined,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...turns.slice(0, -1)],
    temperature: numberIn("#temperature"),
    max_tokens: maxTokens,
    stream: true,
    stream_options: { include_usage: true },
  });
}

// Fills in the last exchange as its answer arrives.
async function answer(exchange, maxTokens, signal, onChange) {
  const started = performance.now();
  const response = await call("v1/chat/completions", { method: "POST", body: requestFor(maxTokens), signal });
  let isCut = false;
  for await (const { error, choices, usage } of events(response)) {
    if (error) throw new Error(error.message);
    const { delta = {}, finish_reason } = choices[0] ?? {};
    exchange.reasoning += delta.reasoning ?? "";
    exchange.text += delta.content ?? "";
    isCut ||= finish_reason === "length";
    if (usage) {
      const seconds = (performance.now() - started) / 1000;
      const cost = `${count(usage.completion_tokens, "token")} in ${seconds.toFixed(1)} s`;
      exchange.note = isCut ? `${cost}. ${explainCut(maxTokens, usage)}` : cost;
    }
    onChange();
  }
}

// Send and Stop never take each other's place, so the second click of a double click cannot hit the other.
function setAnswering(controller, view) {
  answering = controller;
  $(".assistant", view).setAttribute("aria-busy", Boolean(controller));
  if (document.activeElement.matches("#send, #stop") && !hasTouchKeyboard.matches) $("#question").focus();
  $("#send").disabled = Boolean(controller);
  $("#stop").hidden = !controller;
}

$("#ask").onsubmit = async (event) => {
  event.preventDefault();
  if (answering || !$("#question").value.trim()) return;
  const exchange = { question: $("#question").value, reasoning: "", text: "", note: "", error: "" };
  const maxTokens = numberIn("#max-tokens");
  $("#log .unsent")?.remove();
  exchanges.push(exchange);
  save();
  setField($("#question"), "");
  following = true;
  const view = showExchange(exchange);
  const controller = new AbortController();
  setAnswering(controller, view);
  follow();
  const redraw = paced(() => answering === controller && showAnswer(view, exchange));
  let remedies = [];
  try {
    await answer(exchange, maxTokens, controller.signal, redraw);
  } catch (error) {
    if (controller.signal.aborted) exchange.note = "Stopped";
    else [exchange.error, remedies] = explainRefusal(error, maxTokens, exchanges.length > 1);
  }
  setAnswering(null, view);
  if (!exchanges.includes(exchange)) return; // A new chat has begun.
  showAnswer(view, exchange);
  if (!hasAnswer(exchange)) takeBack(exchange, view, remedies);
  save();
};

// A phone's keyboard has no Shift+Enter. So there Enter starts a new line, and only the button sends.
const hasTouchKeyboard = matchMedia("(pointer: coarse)");
$("#question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (hasTouchKeyboard.matches && !event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  $("#ask").requestSubmit();
};

$("#stop").onclick = () => answering?.abort();
$("#clear").onclick = () => {
  answering?.abort();
  showConversation([]);
  $("#question").focus();
};

// A phone may discard a hidden page without telling it, so the answer so far is saved then too.
document.addEventListener("visibilitychange", save);
addEventListener("pagehide", save);

const earlier = recall("conversation") ?? [];
for (const exchange of earlier) if (!exchange.note && !exchange.error) exchange.note = "Stopped"; // By the reload.
showConversation(earlier);
// The autofocus attribute would wait for the first frame, and the form for the key may have opened by then.
$("#question").focus({ preventScroll: true });
