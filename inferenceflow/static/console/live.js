// Refreshes each element marked `data-live="SECONDS"`, until the server leaves that mark off.
// The pause starts at SECONDS, and grows as the wait goes on.

const TIMEOUT_MS = 30000;
const SLOWEST_MS = 5000;

// Changes only what differs, so that focus, selected text and scrolled boxes stay as they are.
function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  // A form keeps its token, or a refresh between two clicks would make them two requests.
  if (old.name === "form_token" && fresh.name === old.name) return;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  freshes.forEach((child, n) => (olds[n] ? patch(olds[n], child) : old.append(child)));
  olds.slice(freshes.length).forEach((child) => child.remove());
}

async function refresh(parts) {
  const options = { headers: { "X-Refresh": "1" }, signal: AbortSignal.timeout(TIMEOUT_MS) };
  const response = await fetch(location.href, options);
  if (response.redirected || response.status === 404) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const part of [...parts, document.getElementById("balance")]) {
    patch(part, page.getElementById(part.id));
  }
}

async function keepFresh() {
  for (let round = 0; ; round++) {
    const parts = [...document.querySelectorAll("[data-live]")];
    if (!parts.length) return;
    const pause = Math.min(SLOWEST_MS, parts[0].dataset.live * (1000 + 100 * round));
    await new Promise((wake) => setTimeout(wake, pause));
    if (document.hidden) continue;
    await refresh(parts).catch(() => parts.forEach((part) => part.classList.add("stale")));
  }
}

keepFresh();
