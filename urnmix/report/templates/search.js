// Finding whole words, beginnings of words and phrases.
const LETTER = "[\\p{L}\\p{N}\\p{M}]";
const SPACED = /^(?![\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}])[\p{L}\p{N}\p{M}]/u;
let rows = null;

async function unpackRows() {
  const text = atob(document.getElementById("rows").textContent);
  const bytes = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) bytes[place] = text.charCodeAt(place);
  rows = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// The start of a word is tested last, so that the search can skip ahead to the letters.
function wordSource(term, beginning = false) {
  const literal = term.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&").replace(/\s+/g, "\\s+").replace(/['’]/g, "['’]");
  const start = SPACED.test(term) ? `(?<!${LETTER}${literal})` : "";
  return literal + start + (beginning ? LETTER + "*" : SPACED.test([...term].at(-1)) ? `(?!${LETTER})` : "");
}

const wordPattern = (term) => new RegExp(wordSource(term), "u");

function querySources(query) {
  return [...query.matchAll(/["“”]([^"“”]*)["“”]?|[^\s"“”]+/g)].flatMap(([word, phrase]) => {
    const term = (phrase ?? word).trim();
    const bare = term.replace(/\*+$/, "");
    return bare ? [wordSource(bare, bare !== term)] : [];
  });
}

// The rows whose text or id has every term. Paging and filtering use the last answer again.
let lastSearch = {};
function matching(query) {
  if (lastSearch.query !== query) {
    const patterns = querySources(query).map((source) => new RegExp(source, "iu"));
    const found = [...rows.ids.keys()].filter((row) => rows.texts[row] != null
      && patterns.every((pattern) => pattern.test(rows.texts[row]) || pattern.test(rows.ids[row])));
    lastSearch = { query, found };
  }
  return lastSearch.found;
}

// Text with its search hits and its telling words marked.
function marked(text, hits, telling) {
  const parts = [];
  let from = 0;
  for (const match of text.matchAll(new RegExp(`(${hits.join("|") || "(?!)"})|${telling.join("|") || "(?!)"}`, "giu"))) {
    parts.push(text.slice(from, match.index), tag(match[1] ? "mark.hit" : "mark.telling", match[0]));
    from = match.index + match[0].length;
  }
  return [...parts, text.slice(from)];
}
