// Users' text only ever goes into textContent, so it is never taken for markup.
const element = (id) => document.getElementById(id);
let state = null;
let busy = false;

async function act(request) {
  if (busy) return; // or a second key would answer a pair that the judge has not seen
  busy = true;
  try {
    const headers = { Authorization: `Bearer ${location.hash.slice(1)}` };
    const response = await fetch("/api", { method: "POST", headers, body: JSON.stringify(request) });
    const body = await response.json();
    if (!response.ok) throw new Error(body.error);
    show(body);
  } catch (error) {
    const cause = error instanceof TypeError ? "`streamer review` does not answer. Start it, and try again" : error.message;
    element("error").textContent = `That did not go through: ${cause}.`;
    element("error").hidden = false;
  } finally {
    busy = false;
  }
}

function show(next) {
  if (next.pair?.id !== state?.pair?.id) element("reason").value = "";
  state = next;
  const { pair, last } = state;
  const answered = last ? `Saved: ${last.query}.${last.model ? ` The model had said ${last.model}.` : ""}` : "";
  const texts = { judge: state.judge, left: state.left, guidelines: state.guidelines, last: answered, query: pair?.query, ad: pair?.ad };
  for (const [id, text] of Object.entries(texts)) element(id).textContent = text ?? "";
  element("choices").replaceChildren(...state.choices.map(button));
  element("error").hidden = true;
  element("pair").hidden = element("skip").disabled = !pair;
  element("done").hidden = Boolean(pair);
  element("undo").disabled = !last;
}

function button(choice) {
  const make = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
  const made = make("button", "");
  made.append(make("kbd", choice.key), ` ${choice.name}`, make("small", choice.meaning ?? ""));
  made.onclick = () => answer(choice);
  return made;
}

function answer(choice) {
  if (state.pair) act({ action: "answer", id: state.pair.id, choice: choice.name, reason: element("reason").value });
}

element("skip").onclick = () => act({ action: "skip", id: state.pair.id });
element("undo").onclick = () => act({ action: "undo", id: state.last.id });

document.onkeydown = (event) => {
  if (event.target === element("reason")) {
    if (!event.isComposing && ["Enter", "Escape"].includes(event.key)) event.target.blur();
    return;
  }
  if (!state || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const choice = state.choices.find((one) => one.key === event.key);
  if (choice) answer(choice);
  if (event.key === "s") element("skip").click();
  if (event.key === "u") element("undo").click();
  if (event.key === "r") {
    event.preventDefault();
    element("reason").focus();
  }
};

window.onhashchange = () => act({ action: "state" });
setInterval(() => state && !state.pair && act({ action: "state" }), 5000);
act({ action: "state" });
