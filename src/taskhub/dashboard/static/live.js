// Keeps the page current by fetching it again. Everything else works without scripts.

const INTERVAL = 2000;

// Changing only what differs keeps the reader's scroll position, selection and half-made click.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  if (old.matches(".fields:focus-within")) return;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const olds = [...old.childNodes];
  const news = [...fresh.childNodes];
  news.forEach((node, index) => (olds[index] ? patch(olds[index], node) : old.append(node)));
  olds.slice(news.length).forEach((node) => node.remove());
}

// Rows move as the data does, and a button must not become another row's under the pointer.
let moved = -Infinity;
addEventListener("pointermove", () => (moved = performance.now()));
const aiming = () =>
  performance.now() - moved < 3000 && document.querySelector(":is(tr, .failure) button:hover");

async function refresh() {
  const offline = document.getElementById("offline");
  try {
    // Not `location.href`: fetch refuses a URL that holds a user name and password.
    const response = await fetch(location.origin + location.pathname + location.search);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const main = page.querySelector("main");
    offline.hidden = main !== null;
    if (main && !aiming()) {
      document.title = page.title;
      patch(document.querySelector("main"), main);
    }
  } catch {
    offline.hidden = false;
  }
}

addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

// A notice is about the last click, so it goes with the next refresh.
const here = new URL(location.pathname + location.search, location.origin);
if (here.searchParams.has("notice")) {
  here.searchParams.delete("notice");
  setTimeout(() => history.replaceState(null, "", here.search || here.pathname), 2 * INTERVAL);
}

for (;;) {
  await new Promise((resolve) => setTimeout(resolve, INTERVAL));
  if (!document.hidden) await refresh();
}
