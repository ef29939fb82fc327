// Users' text only ever goes into textContent, so it is never taken for markup.
const element = (id) => document.getElementById(id);
// A key that another follows sooner than this is part of a text. Digits are pressed most, so they wait least.
const LETTER_PAUSE_MS = 500;
const DIGIT_PAUSE_MS = 250;

let state = null;
let busy = false;
let removal = ""; // What an undo removed is shown until the next answer, so that a stray one is noticed.
// The answers that were given in this tab, which are the only ones that it can undo. They outlast a reload.
const answers = JSON.parse(sessionStorage.answers ?? "[]");

// Return the server's reply, or null if the action failed or another is under way.
async function act(request, progress) {
  if (busy) return null; // A second key would answer a pair that the judge has not seen.
  busy = true;
  const before = element("last").textContent;
  if (progress) say(progress);
  document.body.setAttribute("aria-busy", Boolean(progress));
  try {
    const headers = { Authorization: `Bearer ${location.hash.slice(1)}` };
    const response = await fetch("/api", { method: "POST", headers, body: JSON.stringify(request) });
    const reply = await response.json();
    if (!response.ok) throw new Error(reply.error);
    show(reply);
    return reply;
  } catch (error) {
    const cause = error instanceof TypeError ? "`streamer review` does not answer. Start it, and try again" : error.message;
    say(progress ? "" : before);
    element("error").textContent = `That did not go through: ${cause}.`;
    element("error").hidden = false;
    return null;
  } finally {
    busy = false;
    document.body.setAttribute("aria-busy", false);
  }
}

function show(next) {
  const { pair } = next;
  const isNew = pair?.request !== state?.pair?.request;
  if (!state) element("choices").replaceChildren(...next.choices.map(button));
  state = next;
  element("judge").textContent = state.judge;
  element("left").textContent = state.left;
  element("guidelines").textContent = state.guidelines.join("\n");
  for (const part of ["query", "ad"]) {
    const cut = pair?.[`${part}_cut`] ?? 0;
    const mark = cut > 0 ? ` … [cut here: ${cut.toLocaleString("en")} more characters]` : "";
    element(part).textContent = (pair?.[part] ?? "") + mark;
    element(part).dir = direction(pair?.[part] ?? "");
  }
  element("error").hidden = true;
  element("pair").hidden = element("skip").disabled = !pair;
  element("done").hidden = Boolean(pair);
  element("undo").disabled = !answers.length;
  element("more").hidden = element("ad").scrollHeight <= element("ad").clientHeight;
  if (isNew) {
    element("reason").value = "";
    for (const scrolled of [window, element("query"), element("ad")]) scrolled.scrollTo(0, 0);
  }
}

// A browser goes by the first letter, but a right-to-left ad often starts with a brand in Latin letters.
function direction(text) {
  const count = (pattern) => text.match(pattern)?.length ?? 0;
  const rightToLeft = count(/[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}]/gu);
  return 4 * rightToLeft > count(/\p{L}/gu) ? "rtl" : "ltr";
}

function button(choice) {
  const make = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
  const made = make("button", "");
  made.append(make("kbd", choice.key), ` ${choice.name}`, make("small", choice.meaning ?? ""));
  made.onclick = once(() => answer(choice));
  return made;
}

// The second click of a double click would act on the next pair.
function once(action) {
  return (event) => event.detail < 2 && action();
}

function say(text) {
  element("last").textContent = text;
}

// The marks around it keep a right-to-left query from reordering the sentence.
function quoted(query) {
  return `“\u2068${query.length > 60 ? `${query.slice(0, 60)}…` : query}\u2069”`;
}

function storeAnswers() {
  sessionStorage.answers = JSON.stringify(answers.slice(-100));
  element("undo").disabled = !answers.length;
}

async function answer(choice) {
  if (!state.pair) return;
  const request = { action: "answer", request: state.pair.request, choice: choice.name, reason: element("reason").value };
  const saved = (await act(request, `Saving ${choice.name}…`))?.saved;
  if (!saved) return;
  removal = "";
  answers.push(saved);
  storeAnswers();
  say(`Saved ${saved.choice} for ${quoted(saved.query)}${saved.replaced ? `, in place of ${saved.replaced}` : ""}.`);
}

async function undo() {
  const last = answers.at(-1);
  const reply = last && (await act({ action: "undo", request: last.request, answer: last.answer }, "Undoing…"));
  if (!reply) return;
  answers.pop();
  storeAnswers();
  if (reply.kept) {
    say(`Nothing was removed: your answer for ${quoted(last.query)} has since become ${reply.kept.choice}.`);
    return;
  }
  element("reason").value = last.reason ?? "";
  const what = `${last.choice} for ${quoted(last.query)}`;
  removal = reply.removed ? `Removed ${what}.` : `No answer of ${state.judge} stands now, so ${what} needed no removal.`;
  say(removal);
}

async function skip() {
  if (state.pair && (await act({ action: "skip", request: state.pair.request }, "Skipping…"))) say(`${removal} Skipped.`.trim());
}

element("skip").onclick = once(skip);
element("undo").onclick = once(undo);
// A button that kept the focus after a click would be pressed again by Space or Enter.
document.onclick = (event) => event.detail && event.target.closest("button")?.blur();

// A judge may start to type a reason outside its box. So a key acts only once it proves to stand alone.
let waiting = null;
let typingUntil = 0;

function actionFor(key) {
  const choice = state.choices.find((one) => one.key === key);
  return choice ? () => answer(choice) : { s: skip, u: undo }[key];
}

function startTyping(earlier) {
  if (state.pair) {
    element("reason").value += earlier;
    element("reason").focus();
  } else {
    typingUntil = Date.now() + 3 * LETTER_PAUSE_MS; // There is no box, so the keys do nothing until the typing ends.
  }
}

document.onkeydown = (event) => {
  if (event.target === element("reason")) {
    if (!event.isComposing && ["Enter", "Escape"].includes(event.key)) event.target.blur();
    return;
  }
  if (!state || event.repeat || event.ctrlKey || event.metaKey || event.altKey || event.key.length > 1) return;
  const key = event.key.toLowerCase();
  const action = actionFor(key);
  const earlier = waiting;
  clearTimeout(earlier?.timer);
  waiting = null;
  if (earlier && "su".includes(earlier.key.toLowerCase()) && (/\d/.test(key) || event.key === earlier.key)) {
    earlier.run(); // No word starts so. The second key was meant for a pair that is not shown yet, and is dropped.
  } else if (earlier || Date.now() < typingUntil) {
    startTyping(earlier?.key ?? "");
  } else if (key === "r") {
    event.preventDefault();
    startTyping("");
  } else if (action) {
    const onScreen = state.pair?.request;
    const run = () => {
      waiting = null;
      if (state.pair?.request === onScreen) action();
    };
    waiting = { key: event.key, run, timer: setTimeout(run, /\d/.test(key) ? DIGIT_PAUSE_MS : LETTER_PAUSE_MS) };
  } else if (/\p{L}/u.test(key)) {
    startTyping("");
  }
};

window.onhashchange = () => act({ action: "state" });
setInterval(() => state && !state.pair && act({ action: "state" }), 5000);
act({ action: "state" });
