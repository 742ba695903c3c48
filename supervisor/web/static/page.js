// What every page does: local times, readings of plots, and staying current while it is served.
"use strict";

function showLocalTimes(page) {
  const form = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
  for (const time of page.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    const year = moment.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
    time.title = time.textContent;
    if (!isNaN(moment)) time.textContent = moment.toLocaleString(undefined, { ...form, year });
  }
}

function showReading(event) {
  const plot = event.target.closest?.(".plot");
  if (!plot) return;
  const box = plot.querySelector("svg").getBoundingClientRect();
  const distance = ([share]) => Math.abs(share - (event.clientX - box.left) / box.width);
  const [share, said] = JSON.parse(plot.dataset.readings).reduce((a, b) => (distance(b) < distance(a) ? b : a));
  const gone = event.type === "pointerout" && event.pointerType === "mouse";
  plot.querySelector(".reading").textContent = gone ? "" : said;
  plot.querySelector(".cursor").setAttribute("d", gone ? "" : `M${1000 * share} 0V100`);
}

// In place, so that a click, the focus, a selection or an open patch outlasts the change.
function makeLike(shown, fresh) {
  if (shown.nodeName !== fresh.nodeName || shown.id !== fresh.id) return shown.replaceWith(fresh);
  if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
  if (!shown.attributes) return;
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || shown.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) shown.setAttribute(name, fresh.getAttribute(name));
    else shown.removeAttribute(name);
  }
  const had = [...shown.childNodes], has = [...fresh.childNodes];
  has.forEach((child, at) => (had[at] ? makeLike(had[at], child) : shown.append(child)));
  had.slice(has.length).forEach((child) => child.remove());
}

function stayCurrent(main) {
  const sources = new Map([...main.children].map((part) => [part.id, part.outerHTML]));
  let tag = "";

  function adopt(page) {
    const fresh = page.querySelector("main");
    let before = null;
    showLocalTimes(page);
    for (const part of [...main.children]) if (!page.getElementById(part.id)) part.remove();
    for (const part of [...fresh.children]) {
      const shown = document.getElementById(part.id), source = part.outerHTML;
      if (!shown) before.after(part);
      else if (sources.get(part.id) !== source) makeLike(shown, part);
      sources.set(part.id, source);
      before = shown ?? part;
    }
    document.title = page.title;
    main.toggleAttribute("data-live", fresh.hasAttribute("data-live"));
    document.dispatchEvent(new Event("refreshed"));
  }

  async function refresh() {
    const began = performance.now();
    try {
      if (!document.hidden) {
        const reply = await fetch(location.href, { cache: "no-store", headers: { "If-None-Match": tag } });
        if (reply.ok) adopt(new DOMParser().parseFromString(await reply.text(), "text/html"));
        if (reply.ok) tag = reply.headers.get("ETag") ?? "";
        document.getElementById("offline").hidden = reply.ok || reply.status === 304;
      }
    } catch {
      document.getElementById("offline").hidden = false;
    }
    // A page that is slow to build is asked for seldom.
    if (main.hasAttribute("data-live")) setTimeout(refresh, Math.max(2000, 4 * (performance.now() - began)));
  }

  setTimeout(refresh, 2000);
}

showLocalTimes(document);
if (document.querySelector("main[data-live]")) stayCurrent(document.querySelector("main"));
for (const type of ["pointermove", "pointerdown", "pointerout"]) document.addEventListener(type, showReading);
