// Draws the conversation, and keeps its end in view unless the reader has scrolled up.

let following = true;
let lastTop = 0;

$("#log").onscroll = ({ target: log }) => {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 8) following = true;
  else if (log.scrollTop < lastTop) following = false;
  lastTop = log.scrollTop;
};

function follow() {
  if (following) $("#log").scrollTop = $("#log").scrollHeight;
}

// An exchange is a question with its answer: { question, reasoning, text, note, error }.
function showExchange(exchange) {
  const question = element("p", [exchange.question], { className: "user", dir: "auto" });
  const view = element("div", [question, fromTemplate("#answer")], { className: "exchange" });
  $("#log").append(view);
  showAnswer(view, exchange);
  return view;
}

function showAnswer(view, { reasoning, text, note, error }) {
  // Blank lines at the start, which models write around their reasoning, are not shown.
  const thought = $(".reasoning", view).firstChild ?? $(".reasoning", view).appendChild(new Text());
  thought.appendData(reasoning.trimStart().slice(thought.length));
  $("details", view).hidden = !thought.length;
  showMarkdown($(".text", view), text);
  $(".error", view).textContent = error;
  $(".assistant > .note", view).textContent = note;
  follow();
}

// Returns a function that asks for `draw` to be called soon. Each drawing reads the whole answer, so the longer one
// takes, the longer the next one waits.
function paced(draw) {
  let isDue = false;
  let pause = 0;
  return () => {
    if (isDue) return;
    isDue = true;
    setTimeout(() => {
      const started = performance.now();
      isDue = false;
      draw();
      pause = Math.max(30, 5 * (performance.now() - started));
    }, pause);
  };
}
