// Keeps what was typed into a form that could not be saved, as when the session had ended, and
// puts it back when that form is next opened. It stays in this tab's storage, and only until then.

const form = document.querySelector(".keeps-draft");
// Only the same visitor gets a draft back. Even so, it leaves out the fields with credentials.
const CREDENTIAL = /^(headers|sample|csrf)$|(url|secret|client_key)$/;
const keyOf = (url) => `draft ${document.body.dataset.visitor} ${url}`;

function restore(draft) {
  for (const field of form.querySelectorAll("[name]:not([name=csrf], [name=page])")) {
    if (field.type === "checkbox") field.checked = draft.has(field.name, field.value);
    else if (draft.has(field.name)) field.value = draft.get(field.name);
    const isEdited = field.value !== (field.defaultValue ?? field.value);
    if (isEdited) field.closest("details")?.setAttribute("open", "");
  }
  form.insertAdjacentHTML(
    "afterbegin",
    '<p class="notice warn" role="status">This is what you had typed, apart from URLs, headers, samples and secrets. It is not saved yet.</p>',
  );
}

function takeOut(key) {
  const value = sessionStorage.getItem(key);
  sessionStorage.removeItem(key);
  return value;
}

try {
  const sent = takeOut("sent");
  if (sent && "unsent" in document.body.dataset) sessionStorage.setItem(...JSON.parse(sent));
  const draft = form && takeOut(keyOf(form.action));
  if (draft) restore(new URLSearchParams(draft));
  form?.addEventListener("submit", () => {
    const kept = [...new FormData(form)].filter(
      ([name, value]) => !CREDENTIAL.test(name) && !value.includes("PRIVATE KEY-----"),
    );
    const typed = String(new URLSearchParams(kept));
    sessionStorage.setItem("sent", JSON.stringify([keyOf(form.action), typed]));
  });
} catch (error) {
  if (error.name !== "SecurityError") throw error; // The browser gives this frame no storage.
}
