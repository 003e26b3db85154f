// Conveniences only: every page and form works without this script.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const boxes = () => all("input[name=selected]");

function showSelection() {
  const count = boxes().filter((box) => box.checked).length;
  for (const button of all("[data-needs-selection]")) {
    button.disabled = !count;
    button.textContent = count ? `Replay ${count} selected` : "Replay selected";
  }
}

// Replacing a part must not take away what someone is reading, selecting or pressing.
function isInUse(part) {
  const selection = getSelection();
  return (
    part.querySelector(":popover-open, :focus-visible, :active") ||
    (!selection.isCollapsed && selection.containsNode(part, true))
  );
}

async function refresh() {
  const response = await fetch(location.href, { headers: { "X-Outbox-Refresh": "1" } });
  if (response.redirected) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const parts = all("[data-live]");
  if (parts.some(isInUse)) return;
  for (const part of parts) {
    const fresh = page.getElementById(part.id);
    if (fresh && !fresh.isEqualNode(part)) part.replaceWith(fresh);
  }
}

function keepFresh() {
  const seconds = document.querySelector("[data-refresh]")?.dataset.refresh;
  if (!seconds) return;
  const mark = (stale) => (document.getElementById("stale").hidden = !stale);
  setTimeout(async () => {
    if (!document.hidden) await refresh().then(() => mark(false), () => mark(true));
    keepFresh();
  }, seconds * 1000);
}

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-select-all]")) for (const box of boxes()) box.checked = target.checked;
  showSelection();
});

document.addEventListener("click", async ({ target }) => {
  for (const menu of all(".menu[open]")) menu.open = menu.contains(target);
  if (target.matches("[data-copy]")) {
    await navigator.clipboard.writeText(document.getElementById(target.dataset.copy).textContent);
    target.textContent = "Copied";
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") for (const menu of all(".menu[open]")) menu.open = false;
  if (event.key === "/" && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    document.getElementById("search")?.select();
  }
});

// A double click must not post twice: the second answer would replace a page that shows a secret.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method === "post" && event.timeStamp - form.sentAt < 3000) event.preventDefault();
  else form.sentAt = event.timeStamp;
});

for (const box of all("[data-select-all]")) box.hidden = false;
for (const button of all("[data-copy]")) button.hidden = !navigator.clipboard;
addEventListener("pageshow", showSelection);
keepFresh();
