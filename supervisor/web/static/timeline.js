// The steps lie in the page as data. Only one leaf of them is ever elements, so their number costs little.
function showTimeline(section) {
  const LEAF = 200, DEEPEST = 12, COMMAND_CHARACTERS = 150;
  const [SEQ, AFTER, KIND, DEPTH, FAILED, MINOR, TEXT, NOTE] = [0, 1, 2, 3, 4, 5, 6, 7];
  const CHANGES = new Set(["added", "changed", "removed"]);
  const list = section.querySelector("#rows"), search = section.querySelector("#search");
  let source, steps, chosen, inFailure, show = "notable", leaf = 0, found = null;
  const wanted = {
    notable: (step) => !step[MINOR],
    all: () => true,
    failed: (step) => step[FAILED] || inFailure.has(step),
    changes: (step) => CHANGES.has(step[KIND]),
    network: (step) => step[KIND] === "network",
    model: (step) => step[KIND] === "model",
  };
  const lastLeaf = () => Math.max(Math.ceil(chosen.length / LEAF) - 1, 0);
  const number = (value) => value.toLocaleString("en");

  function load() {
    source = document.getElementById("steps").textContent;
    steps = JSON.parse(source).filter((step) => step[TEXT]);
    inFailure = new Set();
    const above = [];
    for (const step of steps) {
      if (step[KIND] === "command") above[step[DEPTH]] = step;
      if (step[KIND] === "output" && above[step[DEPTH] - 1]?.[FAILED]) inFailure.add(step);
    }
    for (const button of section.querySelectorAll("[data-show]")) {
      const count = steps.filter(wanted[button.dataset.show]).length;
      button.lastElementChild.textContent = number(count);
      button.hidden = !count;
    }
  }

  function choose() {
    const sought = search.value.trim().toLowerCase();
    const kept = sought && show === "notable" ? wanted.all : wanted[show];
    chosen = steps.filter((step) => kept(step) && (!sought || step[TEXT].toLowerCase().includes(sought)));
  }

  function element(tag, name, said) {
    return Object.assign(document.createElement(tag), { className: name, textContent: said });
  }

  // Agents wrap each command in a page of their own shell code.
  function words(step) {
    const cut = step[KIND] === "command" && step[TEXT].length > COMMAND_CHARACTERS + 20 && !search.value;
    const said = element("span", "said", cut ? step[TEXT].slice(0, COMMAND_CHARACTERS) : step[TEXT]);
    if (cut) said.appendChild(element("button", "whole", "… more")).onclick = () => (said.textContent = step[TEXT]);
    return said;
  }

  function row(step) {
    const seconds = Math.max(Math.floor(step[AFTER]), 0), two = (value) => String(value % 60).padStart(2, "0");
    const clock = `${Math.floor(seconds / 3600)}:${two(Math.floor(seconds / 60))}:${two(seconds)}`;
    const item = element("li", step[KIND] + (step[FAILED] ? " failed" : "") + (step === found ? " found" : ""), "");
    const output = step[KIND] === "output", seq = element("a", "seq", output ? "" : step[SEQ]);
    if (!output) seq.href = `#step-${step[SEQ]}`;
    item.style.setProperty("--depth", Math.min(step[DEPTH], DEEPEST));
    item.append(seq, element("span", "clock", clock), words(step), element("span", "note", step[NOTE]));
    return item;
  }

  function draw(to) {
    leaf = Math.min(Math.max(to, 0), lastLeaf());
    const shown = chosen.slice(leaf * LEAF, (leaf + 1) * LEAF);
    list.replaceChildren(...shown.map(row));
    const range = `${number(leaf * LEAF + 1)} to ${number(leaf * LEAF + shown.length)} of ${number(chosen.length)}`;
    section.querySelector("#place").textContent = shown.length ? range : "No step matches.";
    for (const button of section.querySelectorAll("[data-show]")) button.ariaPressed = button.dataset.show === show;
    for (const button of section.querySelectorAll("[data-turn]")) {
      button.disabled = leaf === (["first", "previous"].includes(button.dataset.turn) ? 0 : lastLeaf());
      button.hidden = !lastLeaf();
    }
  }

  // Some steps, such as a command's end, have no row. The nearest before stands for them.
  function goToStep() {
    const seq = Number(/^#step-(\d+)$/.exec(location.hash)?.[1]);
    if (isNaN(seq) || !steps.length) return;
    found = steps.reduce((best, step) => (step[KIND] !== "output" && step[SEQ] <= seq && step[SEQ] > best[SEQ] ? step : best));
    [show, search.value] = [found[MINOR] ? "all" : "notable", ""];
    choose();
    draw(Math.floor(chosen.indexOf(found) / LEAF));
    list.querySelector(".found").scrollIntoView({ block: "center" });
  }

  function restart(to) {
    choose();
    draw(to);
    list.scrollTop = 0;
  }

  document.addEventListener("click", (event) => {
    const button = event.target.closest(".choices button");
    if (event.target.closest("a")?.href === location.href) goToStep();
    if (!button) return;
    show = button.dataset.show ?? show;
    restart({ previous: leaf - 1, next: leaf + 1, last: Infinity }[button.dataset.turn] ?? 0);
  });
  search.addEventListener("input", () => restart(0));
  addEventListener("hashchange", goToStep);
  document.addEventListener("refreshed", () => {
    if (source === document.getElementById("steps").textContent) return;
    const top = list.scrollTop, atEnd = leaf === lastLeaf() && top + list.clientHeight >= list.scrollHeight - 4;
    load();
    choose();
    draw(atEnd ? Infinity : leaf);
    list.scrollTop = atEnd ? list.scrollHeight : top;
  });
  load();
  const live = document.querySelector("main[data-live]");
  restart(live ? Infinity : 0);
  if (live) list.scrollTop = list.scrollHeight;
  goToStep();
}

if (document.getElementById("timeline")) showTimeline(document.getElementById("timeline"));
