// Puts into words why an answer was cut off, or why a message did not fit, and what can be done about it.

const count = (number, noun) => `${Number(number).toLocaleString("en")} ${noun}${Number(number) === 1 ? "" : "s"}`;

function explainCut(maxTokens, usage) {
  if (usage.total_tokens >= contextLength()) {
    const context = `the model's context of ${count(contextLength(), "token")}`;
    return `Cut off, because the conversation has filled ${context}. Start a new chat to make room.`;
  }
  if (usage.completion_tokens === maxTokens) return "Cut off by the Max tokens setting. Raise it for longer answers.";
  return "Cut off at the server's limit on the length of an answer.";
}

// Returns the message to show, and the names of the remedies to offer.
function explainRefusal(error, maxTokens, hasHistory) {
  const length = /maximum context length is (\d+) tokens/.exec(error.message)?.[1];
  if (error.status !== 400 || !length) return [error.message, []];
  const context = `the model's context of ${count(length, "token")}`;
  if (error.param === "max_tokens") {
    const room = count(/at most (\d+)/.exec(error.message)[1], "token");
    const cause = `Max tokens is set to ${maxTokens}, but ${context} has only ${room} left for the answer.`;
    return [`${cause} Lower that setting, or clear it.`, ["clearMaxTokens"]];
  }
  if (hasHistory) {
    const advice = "Remove its oldest messages, or start a new chat.";
    return [`This conversation has outgrown ${context}. ${advice}`, ["dropOldest", "startOver"]];
  }
  const what = $("#system").value.trim() ? "Together with the system prompt, this message" : "This message";
  return [`${what} is too long for ${context}. Shorten it.`, []];
}
