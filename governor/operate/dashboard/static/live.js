// Keeps a page current by fetching it again. Every page works without this script, as a snapshot.
"use strict";

const main = document.querySelector("main");
const toggle = document.querySelector("#live");
const trouble = document.querySelector("#trouble");
const search = document.querySelector("#task-id");
let frozen = false;

// Changes only what differs, so that focus, a selection and what is being typed all survive.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  if (old.nodeName === "FORM" && old.contains(document.activeElement)) return;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  freshes.forEach((node, i) => (olds[i] ? patch(olds[i], node) : old.append(node)));
  olds.slice(freshes.length).forEach((node) => node.remove());
}

function show(page) {
  const link = document.activeElement.closest("main a")?.getAttribute("href");
  patch(main, page.querySelector("main"));
  document.title = page.title;
  // Rows change places, and the focus must stay with its link, or Enter would open another.
  if (link && document.activeElement.getAttribute("href") !== link) {
    const moved = [...main.querySelectorAll("a")].find((a) => a.getAttribute("href") === link);
    (moved ?? main).focus({ preventScroll: true });
  }
}

function report(text) {
  if (trouble.textContent !== text) trouble.textContent = text;
  document.body.classList.toggle("stale", Boolean(text));
}

async function refresh() {
  const old = "What you see is out of date.";
  try {
    // Not location.href, which may hold a password: fetch refuses those.
    const address = location.origin + location.pathname + location.search;
    const response = await fetch(address, { redirect: "error", signal: AbortSignal.timeout(15000) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const outage = page.querySelector("#outage");
    if (outage && !main.querySelector("#outage")) return report(`${outage.dataset.says} ${old}`);
    if (!page.querySelector("main[data-live]")) return report(`The dashboard answered ${response.status}. ${old}`);
    if (!frozen) show(page);
    report("");
  } catch {
    report(`The dashboard does not answer, or your login has ended. ${old}`);
  }
}

// A slow page is asked for less often, so that an open tab is never much of a load.
async function follow() {
  const began = performance.now();
  if (!frozen && !document.hidden) await refresh();
  const took = performance.now() - began;
  setTimeout(follow, Math.min(5000, Math.max(1000 - took, 4 * took)));
}

if (main.hasAttribute("data-live")) {
  toggle.hidden = false;
  toggle.addEventListener("click", () => {
    frozen = !frozen;
    toggle.setAttribute("aria-pressed", String(!frozen));
  });
  setTimeout(follow, 1000);
}

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
  event.preventDefault();
  search.select();
});

// A large purge takes a while, and must not be sent twice.
const commit = document.querySelector("#commit");
commit?.form.addEventListener("submit", () => (commit.disabled = true));
