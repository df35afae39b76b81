// The state that the table and the charts share. A run is known by its place in the ranking.

const COLOURS = 10, FIRST_TICKED = 8, MOST_TIP_ROWS = 12;
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent), table = byId("ranking"), tip = byId("tip");
const everyRun = data.names.map((_, run) => run);
const colours = new Map(everyRun.slice(0, everyRun.length > COLOURS ? FIRST_TICKED : COLOURS).map(run => [run, run]));
let lit;

const view = {
  smoothing: 0,
  isTicked: run => colours.has(run),
  // The best runs come last, and so lie on top.
  drawn: () => everyRun
    .filter(run => colours.has(run) || !byId("only-ticked").checked)
    .sort((a, b) => colours.has(a) - colours.has(b) || b - a),
  attributesOf: run => ({"data-run": run, ...(colours.has(run) && {"data-colour": colours.get(run), class: "ticked"})}),
  point(event, found) {
    light(found?.run);
    tip.hidden = !found;
    if (!found) return;
    const rows = found.rows.filter(({run}, n) => n < MOST_TIP_ROWS || run === found.run).map(({run, value}) =>
      html("tr", run === found.run ? {class: "chosen"} : {}, html("td", {}, labelOf(run)), html("td", {}, numberText(value, 5))));
    tip.replaceChildren(html("div", {class: "soft"}, found.heading), html("table", {}, ...rows));
    const isRight = event.clientX + tip.offsetWidth + 40 < innerWidth;
    tip.style.left = `${Math.max(0, event.clientX + (isRight ? 18 : -18 - tip.offsetWidth))}px`;
    tip.style.top = `${Math.max(0, Math.min(event.clientY + 12, innerHeight - tip.offsetHeight - 4))}px`;
  },
};

const charts = [
  ...data.curves.map(curve => new Curves(view, byId("curves"), curve)),
  ...(byId("scatters") ? data.settings : []).map(setting => new Scatter(view, byId("scatters"), setting, data.values)),
];

function labelOf(run) {
  return html("span", {...view.attributesOf(run), class: "key"}, html("span", {class: "short"}, data.names[run]));
}

function light(run) {
  if (run === lit) return;
  lit = run;
  for (const node of document.querySelectorAll(".lit")) node.classList.remove("lit");
  for (const node of document.querySelectorAll(`[data-run="${run}"]`)) node.classList.add("lit");
  document.body.classList.toggle("has-lit", run !== undefined);
}

function draw() {
  lit = null;
  for (const chart of charts) if (chart.picture.clientWidth) chart.draw();
}

function showTicks() {
  for (const node of document.querySelectorAll("[data-run]")) node.dataset.colour = colours.get(Number(node.dataset.run)) ?? "";
  for (const row of table.tBodies[0].rows) row.querySelector("input").checked = colours.has(Number(row.dataset.run));
  byId("legend")?.replaceChildren(...everyRun.filter(view.isTicked).flatMap(run => [labelOf(run), " "]));
  draw();
}

function tick(run) {
  const used = new Set(colours.values()), free = [...Array(COLOURS).keys()].find(colour => !used.has(colour));
  if (!colours.delete(run)) colours.set(run, free ?? run % COLOURS);
  showTicks();
}

// Cells without a value come last, in either direction.
function sortBy(heading) {
  const isAscending = heading.ariaSort !== "ascending", body = table.tBodies[0];
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = isAscending ? "ascending" : "descending";
  const valueOf = row => row.cells[heading.cellIndex].dataset.value ?? row.cells[heading.cellIndex].textContent.trim();
  const keyed = [...body.rows].map(row => [valueOf(row), row]);
  keyed.sort(([a], [b]) => (a === "-") - (b === "-") || (isAscending ? 1 : -1) * compareTexts(a, b));
  body.append(...keyed.map(([, row]) => row));
}

const runAt = event => (event.target.closest("[data-run]") ? Number(event.target.closest("[data-run]").dataset.run) : undefined);
table.tHead.onclick = event => event.target.closest("th") && sortBy(event.target.closest("th"));
table.onchange = event => tick(runAt(event));
for (const holder of [table, byId("legend")].filter(Boolean)) {
  holder.onpointerover = event => light(runAt(event));
  holder.onpointerleave = () => light();
}
if (data.curves.length) {
  byId("only-ticked").onchange = byId("all-scores").onchange = draw;
  byId("smoothing").oninput = ({target}) => {
    view.smoothing = Number(target.value);
    target.nextElementSibling.value = target.value;
    draw();
  };
}
onresize = draw;
showTicks();
