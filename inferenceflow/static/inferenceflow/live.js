// Keeps the element marked `data-live` fresh, until the server marks it "ended".

const REFRESH_MS = 5000;
const TIMEOUT_MS = 20000;

let timer = null; // Null during a refresh.

function isInUse(node) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
  return isSelected || node.contains(document.activeElement) || node.matches?.(":active");
}

// A node's children, each under a key that its counterpart in a newer page has too.
function childrenByKey(node) {
  const [children, counts] = [new Map(), new Map()];
  for (const child of node.childNodes) {
    const link = child.matches?.("tr, li") ? child.querySelector("a") : child;
    const name = `${child.nodeName} ${child.id} ${link?.href}`;
    counts.set(name, (counts.get(name) ?? 0) + 1);
    children.set(`${name} ${counts.get(name)}`, child);
  }
  return children;
}

// Makes `node` equal to `fresh`. What holds the focus or the selection is updated in place, since
// replacing it would lose them.
function update(node, fresh) {
  if (!(node instanceof Element)) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) node.setAttribute(name, value);

  const [children, wanted] = [childrenByKey(node), childrenByKey(fresh)];
  const kept = new Map([...children].filter(([key, child]) => wanted.has(key) && isInUse(child)));
  children.forEach((child, key) => kept.has(key) || child.remove());
  let next = node.firstChild;
  for (const [key, child] of wanted) {
    const placed = kept.get(key) ?? child;
    if (placed !== child) update(placed, child);
    if (placed === next) next = next.nextSibling;
    else node.insertBefore(placed, next);
  }
}

async function refresh(part) {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.redirected) return location.reload(); // To the sign-in page.
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  update(part, page.querySelector("[data-live]"));
  document.dispatchEvent(new Event("refreshed"));
}

async function keepFresh() {
  clearTimeout(timer);
  timer = null;
  const part = document.querySelector("[data-live]");
  if (part.dataset.live === "ended") return;
  // An old "All is well" must not pass for a new one.
  if (!document.hidden) await refresh(part).catch(() => part.classList.add("stale"));
  timer = setTimeout(keepFresh, REFRESH_MS);
}

timer = setTimeout(keepFresh, REFRESH_MS);
// A hidden tab is not refreshed, so it may be hours old when it is shown again.
document.addEventListener("visibilitychange", () => timer && keepFresh());
