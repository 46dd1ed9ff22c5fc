// The timeline is drawn anew at each zoom, with only the spans in view. Times come in nanoseconds.

const GRAIN = 3; // pixels; spans that share one are drawn as one
const LEAST_LABELLED = 36;
const ROW = 26;
const TITLES = 130;
const MOST_OUTLINES = 400;

function duration(ns) {
  const [scale, unit] = ns >= 1e9 ? [1e9, "s"] : ns >= 1e6 ? [1e6, "ms"] : [1e3, "µs"];
  return `${Number((ns / scale).toPrecision(3))} ${unit}`;
}

// A group takes the name of its longest span.
function groupsInView(spans, from, to, grain) {
  const groups = [];
  for (const [start, length, name] of spans) {
    const end = start + length;
    if (end < from || start > to) continue;
    const last = groups.at(-1);
    if (last && end - last.start < grain) {
      last.end = Math.max(last.end, end);
      last.count += 1;
      if (length > last.length) Object.assign(last, { length, name });
    } else groups.push({ start, end, length, name, count: 1 });
  }
  return groups;
}

// All the bars of a kind are one thick broken line, which draws far faster than a shape for each.
function barsInView({ tracks, names }, from, to, pixel, scale) {
  const labels = { mode: "text", textposition: "middle right", hoverinfo: "skip", showlegend: false, x: [], y: [], text: [] };
  const kinds = new Map();
  for (const [, , kind] of names) {
    const line = { color: colour(kind.replace(" ", "-")), width: ROW - 4, simplify: false };
    kinds.set(kind, { mode: "lines", name: kind, line, x: [], y: [], hovertext: [] });
  }
  tracks.forEach(([, spans], row) => {
    for (const group of groupsInView(spans, from, to, GRAIN * pixel)) {
      const [label, detail, kind] = names[group.name];
      const start = Math.max(group.start, from);
      const width = Math.max((Math.min(group.end, to) - start) / pixel - 1, 1); // 1 parts it from the next
      const others = group.count > 1 ? `the longest of ${group.count} here` : "";
      const hover = [label, detail, duration(group.length), others].filter(Boolean).join("<br>");
      const bars = kinds.get(kind);
      const pieces = Math.ceil(width / GRAIN); // the pointer finds points, not lines
      for (let piece = 0; piece <= pieces + 1; piece++) {
        bars.x.push(piece > pieces ? null : (start + (width * pixel * piece) / pieces) / scale);
        bars.y.push(row);
        bars.hovertext.push(hover);
      }
      if (width < LEAST_LABELLED) continue;
      labels.x.push((start + 2 * pixel) / scale);
      labels.y.push(row);
      labels.text.push(shortened(label.replace(/^(aten::|autograd::engine::evaluate_function: )/, ""), (width - 4) / 7));
    }
  });
  return [...kinds.values(), labels];
}

// The text is escaped for Plotly, so an entity is one character.
function shortened(text, most) {
  const characters = text.match(/&\w+;|./gsu) ?? [];
  return characters.length <= most ? text : `${characters.slice(0, most - 1).join("")}…`;
}

// Plotly puts its own tooltip beside the point, where it would cover the span that it describes.
function showTooltip(tooltip, point, rows) {
  const figure = tooltip.parentElement.getBoundingClientRect();
  const area = tooltip.parentElement.querySelector(".nsewdrag").getBoundingClientRect();
  tooltip.innerHTML = point.hovertext; // Its text was escaped when the page was made.
  tooltip.hidden = false;
  tooltip.style.left = "0"; // At the left edge it has its full width, which is measured next.
  const x = area.left - figure.left + point.xaxis.l2p(point.x);
  tooltip.style.left = `${Math.max(Math.min(x, figure.width - tooltip.offsetWidth), 0)}px`;
  tooltip.style.top = `${area.top - figure.top + (area.height * (point.y + 1)) / rows}px`;
}

// The picked row's spans get an outline. `picked` has a list of spans for each track.
function outlines(picked, from, to, pixel, scale) {
  const line = { color: colour("bad"), width: 2 };
  return picked
    .flatMap((spans, row) => groupsInView(spans, from, to, 4 * GRAIN * pixel).map((group) => ({ ...group, row })))
    .slice(0, MOST_OUTLINES)
    .map(({ start, end, row }) => ({ type: "rect", x0: start / scale, x1: end / scale, y0: row - 0.45, y1: row + 0.45, line }));
}

function followTimeline(element, range) {
  const memory = element.parentElement.nextElementSibling?.closest("[data-kind=memory]")?.querySelector(".chart");
  if (memory?.layout) Plotly.relayout(memory, { "xaxis.range": range });
}

async function drawMemory(element, { data, layout }) {
  // Its axis is the timeline's, so that is where one zooms.
  await plot(element, data, { ...layout, margin: { l: TITLES }, dragmode: false }, { displayModeBar: false, doubleClick: false });
}

async function drawTimeline(element, timeline) {
  const whole = timeline.end;
  const [scale, unit] = whole >= 1e6 ? [1e6, "ms"] : [1e3, "µs"];
  const titles = timeline.tracks.map(([title]) => title);

  function draw(from, to, dragmode) {
    const pixel = (to - from) / Math.max(element.clientWidth - TITLES, 200);
    followTimeline(element, [from / scale, to / scale]);
    return plot(element, barsInView(timeline, from, to, pixel, scale), {
      shapes: outlines(element.picked ?? [], from, to, pixel, scale),
      height: 90 + ROW * titles.length,
      margin: { l: TITLES },
      hoverdistance: ROW / 2,
      font: { size: 11 },
      dragmode,
      xaxis: { range: [from / scale, to / scale], title: { text: unit } },
      yaxis: {
        range: [titles.length - 0.5, -0.5],
        tickvals: [...titles.keys()],
        ticktext: titles,
        fixedrange: true,
        showgrid: false,
      },
    });
  }

  element.timeline = timeline;
  element.show = (from, to) => draw(Math.max(from, 0), Math.min(to, whole), element.layout.dragmode);
  await draw(0, whole, "zoom");
  const tooltip = element.parentElement.querySelector(".tooltip");
  element.on("plotly_hover", ({ points: [point] }) => showTooltip(tooltip, point, titles.length));
  element.on("plotly_unhover", () => (tooltip.hidden = true));
  element.on("plotly_relayout", () => {
    tooltip.hidden = true;
    const { xaxis, dragmode } = element.layout;
    const [from, to] = xaxis.range.map((edge) => edge * scale);
    const all = xaxis.autorange || to <= 0 || from >= whole;
    draw(all ? 0 : Math.max(from, 0), all ? whole : Math.min(to, whole), dragmode);
  });
}
