// What every page does: local times, readings of plots, and staying current while it is served.
"use strict";

function showLocalTimes() {
  const form = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
  for (const time of document.querySelectorAll("time:not([title])")) {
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

// Only the parts that changed are replaced, so that a search, a selection or an open patch stays as it is.
function stayCurrent(main) {
  const sources = new Map([...main.children].map((part) => [part.id, part.outerHTML]));
  let tag = "";

  function adopt(page) {
    const fresh = page.querySelector("main");
    let before = null;
    for (const part of main.querySelectorAll(":scope > *")) if (!page.getElementById(part.id)) part.remove();
    for (const part of [...fresh.children]) {
      let shown = document.getElementById(part.id);
      const source = part.outerHTML;
      if (!shown || sources.get(part.id) !== source) {
        for (const one of part.querySelectorAll("details")) one.open = document.getElementById(one.id)?.open ?? one.open;
        if (shown) shown.replaceWith(part);
        else if (before) before.after(part);
        else main.prepend(part);
        shown = part;
      }
      sources.set(part.id, source);
      before = shown;
    }
    document.title = page.title;
    main.toggleAttribute("data-live", fresh.hasAttribute("data-live"));
    showLocalTimes();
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

if (document.querySelector("main[data-live]")) stayCurrent(document.querySelector("main"));
showLocalTimes();
for (const type of ["pointermove", "pointerdown", "pointerout"]) document.addEventListener(type, showReading);
