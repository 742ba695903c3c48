// A report's timeline. Steps are embedded as JSON, and only one page of them is in the DOM, so a long run stays fast.
function showTimeline(section) {
  const PAGE_SIZE = 200, MAX_DEPTH = 12, COMMAND_CHARACTERS = 150;
  const [SEQ, AFTER, KIND, DEPTH, FAILED, MINOR, TEXT, NOTE, RANGE] = [0, 1, 2, 3, 4, 5, 6, 7, 8];
  const CHANGES = new Set(["added", "changed", "removed"]);
  const list = section.querySelector("#rows"), search = section.querySelector("#search");
  let source, steps, matches, inFailure, show = "notable", page = 0, found = null;
  let linesByStep = new Map(), outputMatches = [];
  const unshortened = new Set(), alsoFound = section.querySelector("#also-found");
  const filters = {
    notable: (step) => !step[MINOR],
    all: () => true,
    failed: (step) => step[FAILED] || inFailure.has(step),
    changes: (step) => CHANGES.has(step[KIND]),
    network: (step) => step[KIND] === "network",
    model: (step) => step[KIND] === "model",
  };
  const lastPage = () => Math.max(Math.ceil(matches.length / PAGE_SIZE) - 1, 0);
  const number = formatNumber;

  function load() {
    source = document.getElementById("steps").textContent;
    steps = JSON.parse(source).filter((step) => step[TEXT]);
    inFailure = new Set();
    const commandAtDepth = [];
    for (const step of steps) {
      if (step[KIND] === "command") commandAtDepth[step[DEPTH]] = step;
      if (step[KIND] === "output" && commandAtDepth[step[DEPTH] - 1]?.[FAILED]) inFailure.add(step);
    }
    for (const button of section.querySelectorAll("[data-show]")) {
      const count = steps.filter(filters[button.dataset.show]).length;
      button.lastElementChild.textContent = number(count);
      button.hidden = !count;
    }
  }

  function applyFilter() {
    const query = search.value.trim().toLowerCase();
    const accepts = query && show === "notable" ? filters.all : filters[show];
    linesByStep = new Map();
    const outputs = steps.filter((step) => step[RANGE]);
    for (const match of outputMatches) {
      const step = outputs.find((step) => step[RANGE][0] <= match.offset && match.offset < step[RANGE][1]);
      linesByStep.set(step, [...(linesByStep.get(step) ?? []), match]);
    }
    const isMatch = (step) => !query || linesByStep.has(step) || step[TEXT].toLowerCase().includes(query);
    matches = steps.filter((step) => accepts(step) && isMatch(step));
  }

  // A step holds only the end of its output, so the logs are searched too.
  async function searchOutput(query, isWanted) {
    const links = [];
    try {
      for (const log of query ? [...document.querySelectorAll(".log")].map((root) => JSON.parse(root.dataset.log)) : []) {
        const { matches, more } = await logSource.search(log.name, query, 0, isWanted);
        if (!isWanted()) return;
        if (log.name === "output.log") outputMatches = matches;
        const count = `${more === null ? "" : "over "}${number(matches.length)} matching line${matches.length === 1 ? "" : "s"}`;
        const link = element("button", "link", `${log.title}: ${count}`);
        link.onclick = () => Object.assign(LogViewer.reveal(log.name).input, { value: query }).dispatchEvent(new Event("input"));
        if (matches.length) links.push(link);
      }
    } catch (error) {
      links.push(`Cannot search the output: ${error.message}`);
    }
    alsoFound.replaceChildren(...links);
    restart(0);
  }

  function openOutput(offset) {
    const viewer = LogViewer.reveal("output.log");
    viewer.run(() => viewer.showOffset(offset));
  }

  // Shorten long commands: agents wrap each one in many lines of their own shell code.
  function stepText(step) {
    if (linesByStep.has(step)) return element("span", "said", linesByStep.get(step).map((match) => match.text).join("\n"));
    const isLong = step[KIND] === "command" && step[TEXT].length > COMMAND_CHARACTERS + 20;
    const truncated = isLong && !search.value && !unshortened.has(step[SEQ]);
    const content = element("span", "said", truncated ? step[TEXT].slice(0, COMMAND_CHARACTERS) : step[TEXT]);
    if (!truncated) return content;
    content.appendChild(element("button", "whole", "… more")).onclick = () => {
      unshortened.add(step[SEQ]);
      content.textContent = step[TEXT];
    };
    return content;
  }

  function stepNote(step) {
    const match = linesByStep.get(step)?.[0];
    if (!step[RANGE] || !(match || step[NOTE])) return element("span", "note", step[NOTE]);
    const button = element("button", "note link", match ? "show in the output" : step[NOTE]);
    button.onclick = () => openOutput(match?.offset ?? step[RANGE][0]);
    return button;
  }

  function row(step) {
    const seconds = Math.max(Math.floor(step[AFTER]), 0), twoDigits = (value) => String(value % 60).padStart(2, "0");
    const clock = `${Math.floor(seconds / 3600)}:${twoDigits(Math.floor(seconds / 60))}:${twoDigits(seconds)}`;
    const item = element("li", step[KIND] + (step[FAILED] ? " failed" : "") + (step[SEQ] === found?.[SEQ] && !step[RANGE] ? " found" : ""), "");
    const output = step[KIND] === "output", seq = element("a", "seq", output ? "" : step[SEQ]);
    if (!output) seq.href = `#step-${step[SEQ]}`;
    item.style.setProperty("--depth", Math.min(step[DEPTH], MAX_DEPTH));
    item.append(seq, element("span", "clock", clock), stepText(step), stepNote(step));
    return item;
  }

  function draw(to) {
    page = Math.min(Math.max(to, 0), lastPage());
    const shown = matches.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
    list.replaceChildren(...shown.map(row));
    const range = `${number(page * PAGE_SIZE + 1)} to ${number(page * PAGE_SIZE + shown.length)} of ${number(matches.length)}`;
    section.querySelector("#place").textContent = shown.length ? range : "No step matches.";
    for (const button of section.querySelectorAll("[data-show]")) button.ariaPressed = button.dataset.show === show;
    for (const button of section.querySelectorAll("[data-turn]")) {
      button.disabled = page === (["first", "previous"].includes(button.dataset.turn) ? 0 : lastPage());
      button.hidden = !lastPage();
    }
  }

  // Some steps, such as a command's end, have no row. Show the nearest earlier step instead.
  function goToStep() {
    const seq = Number(/^#step-(\d+)$/.exec(location.hash)?.[1]);
    if (isNaN(seq) || !steps.length) return;
    found = steps.reduce((best, step) => (step[KIND] !== "output" && step[SEQ] <= seq && step[SEQ] > best[SEQ] ? step : best));
    [show, search.value] = [found[MINOR] ? "all" : "notable", ""];
    alsoFound.replaceChildren();
    outputMatches = [];
    applyFilter();
    draw(Math.floor(matches.indexOf(found) / PAGE_SIZE));
    list.querySelector(".found").scrollIntoView({ block: "center" });
  }

  function restart(to) {
    applyFilter();
    draw(to);
    list.scrollTop = 0;
  }

  document.addEventListener("click", (event) => {
    const button = event.target.closest("#timeline .choices button");
    if (event.target.closest("a")?.href === location.href) goToStep();
    if (!button) return;
    show = button.dataset.show ?? show;
    restart({ previous: page - 1, next: page + 1, last: Infinity }[button.dataset.turn] ?? 0);
  });
  search.addEventListener("input", () => {
    outputMatches = [];
    alsoFound.textContent = search.value.trim() && "Searching the output…";
    restart(0);
  });
  onQuery(search, searchOutput);
  addEventListener("hashchange", goToStep);
  document.addEventListener("refreshed", () => {
    if (source === document.getElementById("steps").textContent) return;
    const top = list.scrollTop, atEnd = page === lastPage() && top + list.clientHeight >= list.scrollHeight - 4;
    load();
    applyFilter();
    draw(atEnd ? Infinity : page);
    list.scrollTop = atEnd ? list.scrollHeight : top;
  });
  load();
  const live = document.querySelector("main[data-running]");
  restart(live ? Infinity : 0);
  if (live) list.scrollTop = list.scrollHeight;
  goToStep();
}

if (document.getElementById("timeline")) showTimeline(document.getElementById("timeline"));
