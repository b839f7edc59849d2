// Keeps the element marked `data-live` fresh, until the server marks it "ended".

const REFRESH_MS = 5000;
const TIMEOUT_MS = 20000;

function isInUse(part) {
  const selection = getSelection();
  const isSelecting = !selection.isCollapsed && part.contains(selection.anchorNode);
  return isSelecting || part.querySelector(":active, :focus-visible") !== null;
}

async function refresh(part) {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.redirected) return location.reload(); // To the sign-in page.
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (isInUse(part)) return;
  part.replaceWith(page.querySelector("[data-live]"));
  document.dispatchEvent(new Event("refreshed"));
}

async function keepFresh() {
  const part = document.querySelector("[data-live]");
  if (part.dataset.live === "ended") return;
  // An old "All is well" must not pass for a new one.
  if (!document.hidden) await refresh(part).catch(() => part.classList.add("stale"));
  setTimeout(keepFresh, REFRESH_MS);
}

setTimeout(keepFresh, REFRESH_MS);
