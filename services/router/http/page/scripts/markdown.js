// Shows a model's text as Markdown. marked only splits it into tokens. The elements are made here, from a fixed list of
// tags, so nothing that a model writes is ever read as HTML, and no address in it is ever fetched.

const withoutHtml = { html() {}, tag() {} }; // A tag is then ordinary text.
const { defaults: markdownOptions } = new marked.Marked({ breaks: true, tokenizer: withoutHtml });
const MOST_NESTING = 32;

// Each level of quotes or lists reads its text again, so a model that repeats "> " for ever would freeze the page.
class ShallowLexer extends marked.Lexer {
  depth = 0;

  blockTokens(...given) {
    if (++this.depth > MOST_NESTING) throw new RangeError("The text is nested too deeply.");
    const tokens = super.blockTokens(...given);
    this.depth--;
    return tokens;
  }
}

const nodesOf = (tokens) => tokens.flatMap((token) => NODES[token.type]?.(token) ?? token.raw);
const wrappedIn = (tag, properties) => (token) => element(tag, nodesOf(token.tokens), properties);

const NODES = {
  space: () => [],
  paragraph: wrappedIn("p", { dir: "auto" }),
  blockquote: wrappedIn("blockquote"),
  strong: wrappedIn("strong"),
  em: wrappedIn("em"),
  del: wrappedIn("del"),
  list_item: wrappedIn("li"),
  heading: (token) => element(`h${token.depth}`, nodesOf(token.tokens), { dir: "auto" }),
  list: ({ ordered, start, items }) => element(ordered ? "ol" : "ul", nodesOf(items), { dir: "auto", start }),
  checkbox: ({ checked }) => element("input", [], { type: "checkbox", checked, disabled: true }),
  text: (token) => (token.tokens ? nodesOf(token.tokens) : token.text),
  escape: ({ text }) => text,
  codespan: ({ text }) => element("code", [text]),
  def: ({ raw }) => element("p", [raw.trim()], { className: "note" }),
  br: () => element("br"),
  hr: () => element("hr"),
  link: (token) => link(token, nodesOf(token.tokens)),
  image: (token) => link(token, [token.text || token.href]),
  code: codeBlock,
  table,
};

function link({ href, raw }, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return raw;
  return element("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

function table({ header, rows }) {
  const cell = (tag) => (each) => element(tag, nodesOf(each.tokens), { className: each.align ?? "" });
  const head = element("thead", [element("tr", header.map(cell("th")))]);
  const body = element("tbody", rows.map((row) => element("tr", row.map(cell("td")))));
  return element("div", [element("table", [head, body])], { className: "table", tabIndex: 0 });
}

function codeBlock({ lang, text }) {
  const block = fromTemplate("#code");
  const [button, code] = [$("button", block), $("code", block)];
  $("span", block).textContent = lang ?? "";
  code.textContent = text;
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code); // A page that is served over plain HTTP has no clipboard.
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return block;
}

const shownBlocks = new WeakMap(); // For each container, the source of each of its children.

// As an answer grows, the blocks that have not changed keep their elements, and so their selection and scrolling.
function showMarkdown(container, text) {
  const before = shownBlocks.get(container) ?? [];
  let sources = [];
  let kept = 0;
  let added;
  try {
    const blocks = new ShallowLexer(markdownOptions).lex(text);
    const definitions = Object.keys(blocks.links).length; // A new one may turn earlier text into a link.
    const visible = blocks.filter((block) => block.type !== "space");
    sources = visible.map((block) => `${definitions} ${block.raw}`);
    while (kept < sources.length && sources[kept] === before[kept]) kept++;
    added = visible.slice(kept).map((block) => element("div", nodesOf([block])));
  } catch {
    [sources, kept, added] = [[], 0, [element("p", [text], { className: "plain" })]]; // It is nested too deeply.
  }
  while (container.children.length > kept) container.lastChild.remove();
  for (const block of added) container.append(block);
  shownBlocks.set(container, sources);
}
