// Keeps the parts marked data-live up to date. It changes nodes in place instead of replacing
// them, so that the focus, the selection, scroll positions and typed text all stay.

const keyOf = (node) =>
  [node.nodeName, ...["id", "data-key", "action"].map((name) => node.getAttribute?.(name))].join();

function patchAttributes(node, fresh) {
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
}

function patchChildren(parent, fresh) {
  const unused = new Map();
  for (const child of parent.childNodes) {
    const key = keyOf(child);
    unused.set(key, [...(unused.get(key) ?? []), child]);
  }
  const pairs = [...fresh.childNodes].map((child) => [unused.get(keyOf(child))?.shift(), child]);
  for (const child of [...unused.values()].flat()) child.remove();
  // Moving a node resets its focus and scroll position, so the one with the focus never moves.
  let previous = null;
  for (const [old, child] of pairs) {
    const node = old ?? child;
    const next = previous ? previous.nextSibling : parent.firstChild;
    const stays = old && (old.nodeType === Node.ELEMENT_NODE ? isNextElement(old, next) : old === next);
    if (!stays && !node.contains(document.activeElement)) parent.insertBefore(node, next);
    if (old) patch(old, child);
    previous = node;
  }
}

function isNextElement(element, next) {
  return element === (next?.nodeType === Node.ELEMENT_NODE ? next : next?.nextElementSibling);
}

function patch(node, fresh) {
  // An open dialog keeps the revision and status that its reader saw when they opened it.
  if (node.isEqualNode(fresh) || node.matches?.("dialog[open]")) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    node.data = fresh.data;
    return;
  }
  patchAttributes(node, fresh);
  patchChildren(node, fresh);
}

const statuses = () => [...document.querySelectorAll(".badge")].map((one) => one.textContent).join();

// A form that deletes what the page shows must get to its own answer, not to "Not found".
let isSubmitting = false;
addEventListener("submit", (event) => (isSubmitting = event.target.method === "post"));
addEventListener("pageshow", () => (isSubmitting = false));

async function refresh() {
  // After a refused form, the address is that of the post, and not that of the page.
  const url = document.body.dataset.page;
  const response = await fetch(url, { headers: { "X-Outbox-Refresh": "1" } });
  if (isSubmitting) return;
  // The session has ended, or what the page shows is gone. The page itself says which.
  if (response.redirected || [403, 404].includes(response.status)) return location.replace(url);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const before = statuses();
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh) patch(part, fresh);
  }
  // The note about the last action may no longer be true.
  if (statuses() !== before) document.getElementById("note")?.remove();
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

keepFresh();
