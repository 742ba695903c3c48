// Reads and searches a run's logs. Only a few pages of a log are in the DOM; output.py says what a page is.
"use strict";

const PAGE_BYTES = Number(document.body.dataset.pageBytes), MAX_MATCHES = Number(document.body.dataset.maxMatches);
const formatNumber = (value) => value.toLocaleString("en");

function element(tag, className, textContent) {
  return Object.assign(document.createElement(tag), { className, textContent });
}

function formatSize(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// Yield each line of a page, with its offset in the log and its index in the page's text.
function* linesOf(page) {
  let offset = page.from, index = 0;
  for (const [number, line] of page.text.split("\n").entries()) {
    yield { line, offset, index };
    offset += page.sizes?.[number] ?? line.length + 1;
    index += line.length + 1;
  }
}

const servedLogs = {
  has: () => true,
  page: (log, page) => servedLogs.get({ log, page }),
  search: (log, q, from) => servedLogs.get({ log, q, from }),
  async get(query) {
    const address = `../api/v1/runs/${location.pathname.split("/").pop()}/output?${new URLSearchParams(query)}`;
    const reply = await fetch(address).catch(() => Promise.reject(Error("the dashboard does not answer")));
    if (!reply.ok) throw Error((await reply.json()).error);
    return reply.json();
  },
};

const embeddedLogs = {
  pagesOf(log) {
    this.all ??= JSON.parse(document.getElementById("pages").content.textContent);
    return this.all[log];
  },
  has: (log, number) => number in embeddedLogs.pagesOf(log),
  async page(log, number) {
    const page = this.pagesOf(log)[number];
    if (typeof page !== "string") return page;
    const packed = atob(page), bytes = new Uint8Array(packed.length);
    for (let index = 0; index < packed.length; index++) bytes[index] = packed.charCodeAt(index);
    return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
  },
  async search(log, query, from, isWanted) {
    const matches = [], wanted = query.toLowerCase();
    for (const number of Object.keys(this.pagesOf(log)).filter((number) => number >= Math.floor(from / PAGE_BYTES) - 1)) {
      if (!isWanted()) break;
      const page = await this.page(log, number);
      for (const { line, offset } of page.text.toLowerCase().includes(wanted) ? linesOf(page) : []) {
        const at = line.toLowerCase().indexOf(wanted), start = line.length > 300 ? Math.max(at - 100, 0) : 0;
        if (offset < from || at < 0) continue;
        if (matches.length === MAX_MATCHES) return { matches, more: offset };
        const text = (start ? "..." : "") + line.slice(start, start + 300) + (line.length > start + 300 ? "..." : "");
        matches.push({ page: page.number, offset, text });
      }
    }
    return { matches, more: null };
  },
};

const logSource = document.getElementById("pages") ? embeddedLogs : servedLogs;

// Call `search(query, isWanted)` once the reader has paused typing. `isWanted()` turns false at the next key.
function onQuery(input, search) {
  let latest;
  input.addEventListener("input", () => {
    clearTimeout(latest);
    const timer = (latest = setTimeout(() => search(input.value.trim(), () => timer === latest), 250));
  });
}

class LogViewer {
  static MAX_PAGES = 8;
  static OVERHANG = PAGE_BYTES / 4;
  static viewers = new WeakMap();

  static of(root) {
    if (!this.viewers.has(root)) this.viewers.set(root, new LogViewer(root));
    return this.viewers.get(root);
  }

  static refreshAll() {
    for (const root of document.querySelectorAll(".log")) if (root.checkVisibility()) LogViewer.of(root).refresh();
  }

  // Scroll the page to a log, and return its viewer.
  static reveal(name) {
    const root = document.getElementById(`log-${name}`);
    root.closest("details")?.setAttribute("open", "");
    root.scrollIntoView();
    return LogViewer.of(root);
  }

  constructor(root) {
    this.root = root;
    [this.box, this.status, this.matches, this.input] = ["pre", ".status", ".matches", "input"].map((s) => root.querySelector(s));
    this.queue = Promise.resolve();
    this.readLog();
    for (const span of this.box.children) {
      span.page = { ...JSON.parse(span.dataset.page), text: span.textContent, logSize: this.log.size };
    }
    const opensAt = this.log.opens_at;
    this.run(() => (opensAt === null ? this.showEnd() : this.showOffset(opensAt)));
    this.box.addEventListener("scroll", () => this.run(() => this.fill()));
    root.querySelector("[data-go=start]").onclick = () => this.run(() => this.showOffset(0));
    root.querySelector("[data-go=end]").onclick = () => this.run(() => this.showEnd());
    onQuery(this.input, (query, isWanted) => this.search(query, 0, isWanted));
  }

  readLog() {
    this.log = JSON.parse(this.root.dataset.log);
    const numbers = new Set();
    for (const [start, end] of this.log.kept) {
      for (let number = Math.floor(start / PAGE_BYTES); number * PAGE_BYTES < end; number++) numbers.add(number);
    }
    this.numbers = [...numbers].filter((number) => logSource.has(this.log.name, number));
  }

  // Changes are made one after the other, since each may wait for a page.
  run(change) {
    this.queue = this.queue.then(change).then(
      () => this.describe(),
      (error) => (this.status.textContent = `Cannot load the output: ${error.message}`),
    );
  }

  get spans() {
    return [...this.box.children];
  }

  get distanceToEnd() {
    return this.box.scrollHeight - this.box.scrollTop - this.box.clientHeight;
  }

  async load(number) {
    const logSize = this.log.size, page = await logSource.page(this.log.name, number);
    return Object.assign(element("span", "", page.text), { page: { ...page, logSize } });
  }

  async show(numbers) {
    const known = new Map(this.spans.filter((span) => !this.mayHaveGrown(span)).map((span) => [span.page.number, span]));
    const spans = await Promise.all(numbers.map((number) => known.get(number) ?? this.load(number)));
    for (const span of spans) span.textContent = span.page.text;
    this.box.replaceChildren(...spans);
    this.markGaps();
  }

  async showEnd() {
    await this.show(this.numbers.slice(-2));
    this.box.scrollTop = this.box.scrollHeight;
  }

  async showOffset(offset) {
    const after = this.numbers.findIndex((number) => number >= Math.floor(offset / PAGE_BYTES));
    const index = after < 0 ? this.numbers.length - 1 : after;
    await this.show(this.numbers.slice(Math.max(index - 1, 0), index + 2));
    const span = this.spans.find((span) => offset < span.page.to) ?? this.spans.at(-1);
    const lines = [...linesOf(span.page)], { line, index: at } = lines.findLast((line) => line.offset <= offset) ?? lines[0];
    const mark = element("mark", "", line);
    span.replaceChildren(span.page.text.slice(0, at), mark, span.page.text.slice(at + line.length));
    this.box.scrollTop = mark.offsetTop - 40;
  }

  mayHaveGrown({ page }) {
    return page.logSize < this.log.size && page.logSize < (page.number + 1) * PAGE_BYTES + LogViewer.OVERHANG;
  }

  async updateGrownPages() {
    for (const span of this.spans.filter((span) => this.mayHaveGrown(span))) {
      const { page } = await this.load(span.page.number);
      if (page.text.startsWith(span.page.text)) span.append(page.text.slice(span.page.text.length));
      else span.textContent = page.text;
      span.page = page;
    }
  }

  // Add a page at the edge that the reader has come near, and drop one at the other. The text in view stays in place.
  async fill() {
    const { box } = this, isNearEnd = this.distanceToEnd < 600;
    const earlier = box.scrollTop < 600 ? this.numbers.findLast((number) => number < this.spans[0].page.number) : undefined;
    const later = isNearEnd ? this.numbers.find((number) => number > this.spans.at(-1).page.number) : undefined;
    if (isNearEnd) await this.updateGrownPages();
    if (earlier === undefined && later === undefined) return;
    const span = await this.load(earlier ?? later), anchor = this.spans.at(earlier === undefined ? -1 : 0);
    const before = anchor.offsetTop - box.scrollTop;
    earlier === undefined ? box.append(span) : box.prepend(span);
    if (this.spans.length > LogViewer.MAX_PAGES) this.spans.at(earlier === undefined ? 0 : -1).remove();
    this.markGaps();
    box.scrollTop = anchor.offsetTop - before;
  }

  markGaps() {
    const where = this.log.kept.length > 1 ? "were not kept" : "are not in this file; supervisor logs prints them";
    this.spans.forEach((span, index, spans) => {
      const missing = index ? span.page.from - spans[index - 1].page.to : 0;
      if (missing > 0) span.dataset.gap = `${formatSize(missing)} of output ${where}`;
      else delete span.dataset.gap;
    });
  }

  describe() {
    const from = this.spans[0].page.from, to = this.spans.at(-1).page.to, size = Math.max(this.log.size, to);
    const place = from + ((to - from) * (this.box.scrollTop + this.box.clientHeight)) / this.box.scrollHeight;
    const missing = Math.max(size - this.numbers.length * PAGE_BYTES, 0);
    const lacking = missing > PAGE_BYTES ? `; ${formatSize(missing)} in the middle cannot be read or searched here` : "";
    this.status.textContent = `${Math.round((100 * place) / size)}% of ${formatSize(size)}${lacking}`;
  }

  // Follow a growing log, but only while the reader is at its end.
  refresh() {
    this.run(async () => {
      const size = this.log.size, last = this.spans.at(-1).page;
      const isFollowing = this.distanceToEnd < 8 && last.number >= this.numbers.at(-1) && !this.box.querySelector("mark");
      this.readLog();
      if (this.log.size === size) return;
      if (isFollowing && last.number < this.numbers.at(-1)) return this.showEnd();
      await this.updateGrownPages();
      if (isFollowing) this.box.scrollTop = this.box.scrollHeight;
      else await this.fill();
    });
  }

  async search(query, from, isWanted) {
    const found = this.root.querySelector(".found-count");
    if (!from) this.matches.replaceChildren();
    found.textContent = query && "Searching…";
    if (!query) return;
    try {
      const { matches, more } = await logSource.search(this.log.name, query, from, isWanted);
      if (!isWanted()) return;
      for (const match of matches) {
        const button = this.matches.appendChild(element("button", "", match.text));
        button.onclick = () => this.run(() => this.showOffset(match.offset));
      }
      const count = this.matches.children.length, lines = `${formatNumber(count)} matching line${count === 1 ? "" : "s"}`;
      found.textContent = !count ? "No line matches." : more === null ? `${lines}.` : `The first ${lines}.`;
      if (more !== null) found.appendChild(element("button", "link", "Find more")).onclick = () => this.search(query, more, isWanted);
      if (!from) this.matches.firstChild?.click();
    } catch (error) {
      found.textContent = `Cannot search the output: ${error.message}`;
    }
  }
}

LogViewer.refreshAll();
document.addEventListener("refreshed", LogViewer.refreshAll);
document.addEventListener("toggle", LogViewer.refreshAll, true);
