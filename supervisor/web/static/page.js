// For every page: show local times and a plot's values, copy commands, and keep a served page current.

function formatTime(moment) {
  const year = moment.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return moment.toLocaleString(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", year });
}

function showLocalTimes(page) {
  for (const time of page.querySelectorAll("time")) {
    time.title = time.textContent;
    if (!isNaN(new Date(time.dateTime))) time.textContent = formatTime(new Date(time.dateTime));
  }
}

function showReading(event) {
  const plot = event.target.closest?.(".plot[data-readings]");
  if (!plot) return;
  const box = plot.querySelector("svg").getBoundingClientRect();
  const distance = ([x, y]) => Math.hypot(box.left + x * box.width - event.clientX, (box.top + y * box.height - event.clientY) / 4);
  const [x, , label] = JSON.parse(plot.dataset.readings).reduce((a, b) => (distance(b) < distance(a) ? b : a));
  const pointerLeft = event.type === "pointerout" && event.pointerType === "mouse";
  plot.querySelector(".reading").textContent = pointerLeft ? "" : label;
  plot.querySelector(".cursor").setAttribute("d", pointerLeft ? "" : `M${1000 * x} 0V100`);
}

// Pointing at a run in a group's table brings out its curves.
function highlightRun(event) {
  const run = event.target.closest?.("tr[data-run]")?.dataset.run;
  for (const curve of document.querySelectorAll("path[data-run]")) curve.classList.toggle("faded", !!run && curve.dataset.run !== run);
}

async function copyCommand(event) {
  const button = event.target.closest("button.copy");
  if (!button) return;
  const code = button.parentElement.querySelector("code");
  getSelection().selectAllChildren(code);
  const isCopied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
  button.textContent = isCopied || document.execCommand("copy") ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

// Update a DOM node in place to match another, so that the focus, a selection and a scroll position survive.
// Children are matched by their ids. Those of an element with `data-keep` belong to a script, and are left alone.
function morph(current, fresh) {
  if (current.nodeValue !== fresh.nodeValue) current.nodeValue = fresh.nodeValue;
  if (!current.attributes || current.hasAttribute("data-keep")) return;
  for (const name of new Set([...current.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || current.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) current.setAttribute(name, fresh.getAttribute(name));
    else current.removeAttribute(name);
  }
  const wanted = new Set([...fresh.children].map((child) => child.id)), byId = new Map();
  for (const child of [...current.children].filter((child) => child.id)) wanted.has(child.id) ? byId.set(child.id, child) : child.remove();
  let next = current.firstChild;
  const dropNext = () => {
    const dropped = next;
    next = next.nextSibling;
    dropped.remove();
  };
  for (const child of [...fresh.childNodes]) {
    const match = child.id ? byId.get(child.id) : next && !next.id && next.nodeName === child.nodeName ? next : null;
    while (match && next && next !== match && !next.id) dropNext();
    if (match && match === next) next = next.nextSibling;
    else current.insertBefore(match ?? child, next);
    if (match && !match.isEqualNode(child)) morph(match, child);
  }
  while (next) dropNext();
}

function startPolling(main) {
  const POLL_MS = 2000, PATIENCE_MS = 5000;
  const banner = document.getElementById("offline"), opened = new Map();
  let etag = "", updatedAt = new Date(), timer, latest;

  function update(page) {
    showLocalTimes(page);
    morph(main, page.querySelector("main"));
    for (const [id, isOpen] of opened) document.getElementById(id)?.toggleAttribute("open", isOpen);
    document.title = page.title;
    document.dispatchEvent(new Event("refreshed"));
  }

  function goOffline(why, advice = "To start it and get its address, run:") {
    banner.querySelector("#offline-why").textContent = `Not updated since ${formatTime(updatedAt)}. ${why} ${advice}`;
    banner.hidden = false;
  }

  const noAnswer = () =>
    goOffline("The dashboard does not answer: its daemon has stopped, or the connection to it (such as an SSH tunnel) is down.");

  // A request to a frozen daemon, or through a dead tunnel, never ends. Nor does one for a slow page, for a while.
  function checkHealth() {
    fetch(`${main.dataset.live}api/v1/health`, { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(noAnswer);
  }

  async function refresh() {
    timer = clearTimeout(timer);
    latest?.abort();
    const request = (latest = new AbortController()), startTime = performance.now();
    const watchdog = setInterval(checkHealth, PATIENCE_MS);
    try {
      const headers = { "If-None-Match": etag };
      const reply = document.hidden ? null : await fetch(location.href, { cache: "no-store", headers, signal: request.signal });
      if (reply?.status === 401) return goOffline("The daemon has restarted, and this address has expired.", "For the new one, run:");
      if (reply?.ok) {
        update(new DOMParser().parseFromString(await reply.text(), "text/html"));
        etag = reply.headers.get("ETag") ?? "";
      }
      if (reply?.ok || reply?.status === 304) [updatedAt, banner.hidden] = [new Date(), true];
      else if (reply) goOffline(`The dashboard says: ${(await reply.text()).replace("supervisor: ", "").trim()}`, "For its first page, run:");
    } catch {
      if (request.signal.aborted) return;
      noAnswer();
    } finally {
      clearInterval(watchdog);
    }
    // Poll less often for a page that is slow to build.
    if (request === latest) timer = setTimeout(refresh, Math.min(Math.max(POLL_MS, 4 * (performance.now() - startTime)), 30000));
  }

  function applyFilters() {
    const values = [...new FormData(document.getElementById("filters"))].filter(([, value]) => value);
    history.replaceState(null, "", `?${new URLSearchParams(values)}`);
    refresh();
  }

  document.addEventListener("toggle", ({ target }) => opened.set(target.id, target.open), true);
  document.addEventListener("visibilitychange", () => timer && refresh());
  if (document.getElementById("filters")) {
    onQuery(document.querySelector("#filters [name=q]"), applyFilters);
    document.addEventListener("change", ({ target }) => target.matches("#filters select") && applyFilters());
  }
  timer = setTimeout(refresh, POLL_MS);
}

showLocalTimes(document);
if (document.querySelector("main[data-live]")) startPolling(document.querySelector("main"));
for (const type of ["pointermove", "pointerdown", "pointerout"]) document.addEventListener(type, showReading);
document.addEventListener("pointerover", highlightRun);
document.addEventListener("click", copyCommand);
