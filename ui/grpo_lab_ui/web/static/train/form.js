// Runs once for the Train tab. Gradio provides `element`, `props`, `watch`, `trigger`, `upload` and `server`.
// The page holds the form's state, sends it with each action in turn, and shows what comes back. It decides nothing.
const POLL_MS = 400;
const RETRY_MS = 2000;
const TYPING_MS = 300;

const root = Object.assign(document.createElement("div"), { id: "train" });
element.after(root); // Gradio resets the component's own element at each update
const waiting = [];
const beingTyped = new WeakSet();
let state = null;
let unshown = null;
let isSending = false;
let isPointerDown = false;
let pollTimer, typingTimer;

function act(action) {
  waiting.push(action);
  if (action.name !== "poll") root.dataset.waiting = action.file ? "upload" : "";
  if (!isSending) sendAll();
}

async function sendAll() {
  isSending = true;
  clearTimeout(pollTimer);
  let answer;
  while (waiting.length) {
    answer = await send(waiting.shift());
    state = answer.state;
    if (answer.started.length) trigger("started", { runs: answer.started });
  }
  isSending = false;
  unshown = answer.html;
  show();
  if (answer.busy) pollTimer = setTimeout(() => act({ name: "poll" }), POLL_MS);
}

async function send({ file, ...action }) {
  if (file) {
    const uploaded = await upload(file).catch(() => null);
    Object.assign(action, { value: uploaded?.path ?? "", is_upload: true });
  }
  for (;;) {
    const answer = await server.answer({ state, action }).catch(() => null);
    root.classList.toggle("offline", !answer);
    if (answer) return answer;
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

// Never in the middle of a click, which would miss if its button moved.
function show() {
  if (unshown === null || isSending || isPointerDown) return;
  const page = root.firstElementChild?.id;
  const hadCheck = root.querySelector("#preflight");
  morph(root, unshown);
  unshown = null;
  for (const control of root.querySelectorAll(":is(input, textarea, select)[data-key]")) showValue(control);
  filter();
  delete root.dataset.waiting;
  if (page && page !== root.firstElementChild.id) scrollTo(0, 0);
  else if (page && !hadCheck) root.querySelector("#preflight")?.scrollIntoView({ behavior: "smooth", block: "center" });
}

function showValue(control) {
  if (beingTyped.has(control) || control.type === "file") return;
  if (control.type === "checkbox") control.checked = control.defaultChecked;
  else if (control.options) control.selectedIndex = [...control.options].findIndex((each) => each.defaultSelected);
  else if (control.value !== control.defaultValue) control.value = control.defaultValue;
}

function actionOf(control, value = control.type === "checkbox" ? control.checked : control.value) {
  return { name: control.dataset.action ?? "set", key: control.dataset.key ?? "", value };
}

// The search among the advanced settings.

function filter(hasChanged) {
  const words = root.querySelector("#setting-search")?.value.toLowerCase().split(/\s+/).filter(Boolean) ?? [];
  let found = 0;
  for (const group of root.querySelectorAll(".group")) {
    const items = [...group.querySelectorAll("[data-search]")];
    for (const item of items) {
      const text = `${group.dataset.title} ${item.dataset.search}`.toLowerCase();
      item.hidden = !words.every((word) => text.includes(word));
    }
    for (const item of items) if (item.querySelector("[data-search]:not([hidden])")) item.hidden = false;
    group.hidden = items.every((item) => item.hidden);
    if (hasChanged) group.open = words.length > 0;
    if (!group.hidden) found += 1;
  }
  root.querySelector("#no-setting")?.toggleAttribute("hidden", found > 0);
}

function reveal(title) {
  root.querySelector("#setting-search").value = "";
  filter();
  const group = root.querySelector(`.group[data-title="${title}"]`);
  root.querySelector("#advanced").open = group.open = true;
  group.scrollIntoView({ behavior: "smooth" });
}

// What the person does.

root.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.dataset.reveal) reveal(button.dataset.reveal);
  else if (button?.dataset.action) act(actionOf(button));
});

root.addEventListener("submit", (event) => {
  event.preventDefault();
  act(actionOf(event.target, event.target.elements.source.value));
});

root.addEventListener("change", ({ target }) => {
  if (target.type === "file") {
    if (target.files.length) act({ ...actionOf(target), file: target.files[0] });
    target.value = ""; // or the same file could not be chosen again
  } else if (target.matches("select, [type=checkbox]")) {
    act(actionOf(target));
  } else {
    commit(target);
  }
});

function commit(control) {
  if (!beingTyped.delete(control)) return;
  clearTimeout(typingTimer);
  act(actionOf(control));
}

root.addEventListener("focusout", ({ target }) => commit(target));

root.addEventListener("input", ({ target }) => {
  if (target.id === "setting-search") filter(true);
  if (!target.matches(":is(input[type=text], textarea)[data-key]")) return;
  beingTyped.add(target);
  clearTimeout(typingTimer);
  typingTimer = setTimeout(() => act({ ...actionOf(target), name: "typing" }), TYPING_MS);
});

// In the editor a new line keeps the indent, and gains one after a colon.
root.addEventListener("keydown", (event) => {
  const editor = event.target;
  if (event.key !== "Enter" || !editor.matches(".editor textarea")) return;
  event.preventDefault();
  const line = editor.value.slice(0, editor.selectionStart).split("\n").at(-1);
  document.execCommand("insertText", false, `\n${line.match(/^ */)[0]}${line.endsWith(":") ? "    " : ""}`);
});

root.addEventListener(
  "toggle",
  ({ target }) => {
    if (target.open && target.dataset.opening) act({ name: target.dataset.opening });
  },
  true,
);

// The first page takes a file that is dropped anywhere. The plan takes one that is dropped on a file's field.
for (const kind of ["dragover", "drop"]) {
  root.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    const picker = event.target.closest("[data-drop]")?.querySelector("input[type=file]");
    if (kind === "drop" && picker) act({ ...actionOf(picker), file: event.dataTransfer.files[0] });
  });
}

root.addEventListener("pointerdown", ({ target }) => (isPointerDown = !target.closest("select")));
for (const kind of ["pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(kind, () =>
    setTimeout(() => {
      isPointerDown = false;
      show();
    }),
  );
}

function takeRequest() {
  if (props.value) act(JSON.parse(props.value));
}

act({ name: "poll" });
takeRequest();
watch("value", takeRequest);
