// The two kinds of chart. Text enters the page only as text nodes, so a user's text can never become markup.

const LEFT = 56, RIGHT = 20, TOP = 8, BOTTOM = 24;
const MOST_BANDS = 3, MOST_DOTS = 20, MOST_CATEGORIES = 12;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// `view` is the state that all charts share. A subclass draws its marks, and says what lies at a place.
class Chart {
  constructor(view, holder, title, height, isLog) {
    Object.assign(this, {view, title, height});
    this.log = html("input", {type: "checkbox"});
    this.log.checked = isLog;
    this.log.onchange = () => this.draw();
    this.remark = html("span", {class: "soft"});
    this.picture = svg("svg", {height, role: "img", "aria-label": title});
    this.picture.onpointermove = this.picture.onpointerdown = event => {
      const corner = this.picture.getBoundingClientRect();
      view.point(event, this.read(event.clientX - corner.left, event.clientY - corner.top));
    };
    this.picture.onpointerleave = () => {
      this.cursor.replaceChildren();
      view.point();
    };
    const toggle = html("label", {class: "soft"}, this.log, "log scale");
    holder.append(html("figure", {}, html("figcaption", {}, html("strong", {}, title), this.remark, toggle), this.picture));
  }

  get right() { return this.picture.clientWidth - RIGHT; }

  valueScale(byRun) {
    const of = isTicked => byRun.filter(([run]) => this.view.isTicked(run) === isTicked).map(([, values]) => values);
    return scale(of(true).flat(), this.height - BOTTOM, TOP, {isLog: this.log.checked, others: of(false), most: this.height / 40});
  }

  frame(marks) {
    const {x, y, right} = this, bottom = this.height - BOTTOM, [width, height] = [right - LEFT + RIGHT, bottom - TOP];
    this.cursor = svg("g");
    this.picture.replaceChildren(
      ...y.ticks.flatMap(value => [
        svg("path", {class: "grid", d: `M${LEFT} ${y.place(value)}H${right}`}),
        svg("text", {x: LEFT - 6, y: y.place(value) + 4, "text-anchor": "end"}, y.text(value)),
      ]),
      ...x.ticks.flatMap(value => [
        svg("path", {class: "grid", d: `M${x.place(value)} ${TOP}V${bottom}`}),
        svg("text", {x: x.place(value), y: bottom + 17, "text-anchor": "middle"}, x.text(value)),
      ]),
      // An inner picture cuts off what leaves the axes.
      svg("svg", {x: LEFT, y: TOP, width, height, viewBox: `${LEFT} ${TOP} ${width} ${height}`}, ...marks, this.cursor),
    );
  }
}

class Curves extends Chart {
  constructor(view, holder, {title, lines}) {
    const values = lines.flatMap(line => (line ? line.points.map(point => point[1]) : [])).filter(value => value !== null);
    super(view, holder, title, 340, title !== "lr" && spansDecades(values, 50));
    this.lines = lines;
  }

  draw() {
    const {view} = this, runs = view.drawn().filter(run => this.lines[run]);
    const hasBands = runs.filter(view.isTicked).length <= MOST_BANDS, isDetailed = run => hasBands && view.isTicked(run);
    this.shown = runs.map(run => ({run, points: smoothed(this.lines[run].points, view.smoothing)}));
    const lastStep = extent([1, ...this.shown.map(({points}) => points.at(-1)[0])])[1];
    this.x = {...scale([0, lastStep], LEFT, this.right, {margin: 0, smallestGap: 1}), text: stepText};
    const held = ({run, points}) => (isDetailed(run) && !view.smoothing ? this.lines[run].points.flatMap(p => p.slice(1)) : points.map(p => p[1]));
    this.y = this.valueScale(this.shown.map(line => [line.run, held(line).filter(value => value !== null)]));
    const hasGaps = runs.some(run => view.isTicked(run) && this.lines[run].gaps.length);
    const hasCuts = this.log.checked && this.shown.some(({points}) => points.some(p => p[1] !== null && p[1] <= 0));
    this.remark.textContent = [hasGaps && "dashes: not finite", hasCuts && "values up to 0 left out"].filter(Boolean).join("; ");
    this.frame(this.shown.map(({run, points}) => this.line(run, points, isDetailed(run))));
  }

  path(points) {
    const {x, y} = this, move = n => (n && y.takes(points[n - 1][1]) ? "L" : "M");
    return points.map(([step, value], n) => (y.takes(value) ? `${move(n)}${x.place(step).toFixed(1)} ${y.place(value).toFixed(1)}` : "")).join("");
  }

  line(run, points, isDetailed) {
    const {x, y} = this, {points: raw, gaps} = this.lines[run], group = svg("g", this.view.attributesOf(run));
    if (isDetailed) {
      const whole = raw.filter(point => y.takes(point[2] ?? point[1]));
      const edge = place => whole.map(point => [point[0], point[place] ?? point[1]]);
      group.append(svg("path", {class: "band", d: this.path([...edge(3), ...edge(2).reverse()])}));
      if (points !== raw) group.append(svg("path", {class: "raw", d: this.path(raw)}));
    }
    group.append(svg("path", {class: "line", d: this.path(points)}));
    for (const [step, value] of points.length < MOST_DOTS ? points.filter(point => y.takes(point[1])) : []) {
      group.append(svg("circle", {cx: x.place(step), cy: y.place(value), r: this.view.isTicked(run) ? 3 : 2}));
    }
    if (this.view.isTicked(run) && gaps.length) {
      group.append(svg("path", {class: "gap", d: gaps.map(step => `M${x.place(step)} ${TOP}V${this.height}`).join("")}));
    }
    return group;
  }

  // The nearest run, and with it the ticked ones that have a point at about that step.
  read(left, top) {
    const {x, y} = this;
    const hits = this.shown.map(({run, points}) => {
      const [step, value] = nearest(points, point => Math.abs(x.place(point[0]) - left));
      return {run, step, value};
    });
    const chosen = nearest(hits.filter(hit => y.takes(hit.value)), hit => Math.hypot(x.place(hit.step) - left, y.place(hit.value) - top));
    if (!chosen) return null;
    const [cx, cy] = [x.place(chosen.step), y.place(chosen.value)];
    this.cursor.replaceChildren(svg("path", {class: "cursor", d: `M${cx} ${TOP}V${this.height}`}), svg("circle", {class: "cursor", cx, cy, r: 5}));
    const beside = hit => hit === chosen || (this.view.isTicked(hit.run) && Math.abs(x.place(hit.step) - cx) < 4);
    const rows = hits.filter(beside).sort((a, b) => (b.value ?? Infinity) - (a.value ?? Infinity));
    const isSmoothed = this.shown.some(({run, points}) => run === chosen.run && points !== this.lines[run].points);
    return {run: chosen.run, heading: `Step ${chosen.step.toLocaleString("en")}${isSmoothed ? ", smoothed" : ""}`, rows};
  }
}

class Scatter extends Chart {
  constructor(view, holder, {title, values}, scores) {
    super(view, holder, title, 230, spansDecades(scores.filter(score => score !== null), 50));
    Object.assign(this, {values, scores});
  }

  settingScale(texts) {
    const kinds = [...new Set(texts)].sort(compareTexts), {right} = this, numbers = texts.map(Number);
    if (kinds.length > 5 && kinds.every(isNumeral)) {
      const axis = scale(numbers, LEFT, right, {isLog: spansDecades(numbers, 20), most: 5, margin: 0.06});
      return {...axis, at: run => axis.place(Number(this.values[run]))};
    }
    const width = (right - LEFT) / kinds.length, letters = Math.max(1, Math.floor(width / 7));
    const place = text => LEFT + width * (kinds.indexOf(text) + 0.5);
    const cut = text => (text.length > letters ? `…${text.slice(text.length + 1 - letters)}` : text);
    return {
      place,
      // Runs with the same value are spread a little, so that none hides another.
      at: run => place(this.values[run]) + Math.min(width / 3, 30) * ((run * 0.618) % 1 - 0.5),
      ticks: kinds.length > MOST_CATEGORIES ? [] : kinds,
      text: text => cut(isNumeral(text) && text.length > letters ? numberText(Number(text), 2) : text),
    };
  }

  draw() {
    const {view, scores} = this, runs = view.drawn().filter(run => this.values[run] !== null && scores[run] !== null);
    const y = (this.y = scale(runs.map(run => scores[run]), this.height - BOTTOM, TOP, {isLog: this.log.checked, margin: 0.07, most: 5}));
    const x = (this.x = this.settingScale(runs.map(run => this.values[run])));
    this.dots = runs.filter(run => y.takes(scores[run])).map(run => ({run, cx: x.at(run), cy: y.place(scores[run])}));
    this.frame(this.dots.map(({run, cx, cy}) => svg("circle", {...view.attributesOf(run), cx, cy, r: view.isTicked(run) ? 5 : 3.5})));
  }

  read(left, top) {
    const run = nearest(this.dots, dot => Math.hypot(dot.cx - left, dot.cy - top))?.run;
    if (run === undefined) return null;
    return {run, heading: `${this.title} = ${this.values[run].slice(0, 60)}`, rows: [{run, value: this.scores[run]}]};
  }
}

