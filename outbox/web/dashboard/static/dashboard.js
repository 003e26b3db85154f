// Conveniences for lists, forms, menus and dialogs. Every page works without them.

const all = (selector) => [...document.querySelectorAll(selector)];
const boxes = () => all("input[name=selected]");

function showSelection() {
  const count = boxes().filter((box) => box.checked).length;
  for (const button of all("[data-needs-selection]")) {
    button.disabled = !count;
    button.textContent = count ? `Replay ${count} selected` : "Replay selected";
  }
}

function unfold(field) {
  for (const details of all("details")) details.open ||= details.contains(field);
}

// A frame or a page without TLS may have no clipboard, and then the text is selected instead.
async function copy(button) {
  const source = document.getElementById(button.dataset.copy);
  try {
    await navigator.clipboard.writeText(source.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(source);
    button.textContent = "Selected";
  }
}

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-select-all]")) for (const box of boxes()) box.checked = target.checked;
  showSelection();
});

document.addEventListener("click", ({ target }) => {
  for (const menu of all(".menu[open]")) menu.open = menu.contains(target);
  if (target.matches("[data-copy]")) copy(target);
  // Older browsers do not know the `command` attribute, which opens a dialog without a script.
  if (target.matches("[commandfor]") && !("command" in target)) {
    const dialog = document.getElementById(target.getAttribute("commandfor"));
    if (dialog.open) dialog.close();
    else dialog.showModal();
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") for (const menu of all(".menu[open]")) menu.open = false;
  if (event.key === "/" && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    document.getElementById("search")?.select();
  }
});

// The browser cannot point at an invalid field in a folded section, and would block silently.
document.addEventListener("invalid", ({ target }) => unfold(target), true);

// A double click must not post twice: the second answer would replace a page that shows a secret.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  if (event.timeStamp - form.sentAt < 3000) event.preventDefault();
  else form.sentAt = event.timeStamp;
  // If this page is the answer to a refused post, going back to it must not ask to post again.
  history.replaceState(null, "", document.body.dataset.page);
});

const refused = all("[aria-invalid=true]");
refused.forEach(unfold);
refused[0]?.focus();
addEventListener("pageshow", showSelection);
showSelection();
