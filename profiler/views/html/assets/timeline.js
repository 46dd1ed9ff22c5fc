// The timeline is drawn anew at each zoom, with only the spans in view. Times come in nanoseconds.

const GRAIN = 3; // pixels; spans that share one are drawn as one
const LEAST_LABELLED = 36; // pixels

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

function barsInView({ tracks, names }, from, to, pixel, scale) {
  const kinds = new Map();
  for (const [, , kind] of names) {
    const marker = { color: colour(kind.replace(" ", "-")), line: { width: 0 } };
    const lists = { base: [], x: [], y: [], text: [], hovertext: [] };
    const labels = { textposition: "inside", insidetextanchor: "start", textangle: 0, constraintext: "none" };
    const textfont = { size: 11, color: colour("text") };
    kinds.set(kind, { type: "bar", orientation: "h", width: 0.86, name: kind, marker, textfont, ...labels, ...lists });
  }
  tracks.forEach(([, spans], row) => {
    for (const group of groupsInView(spans, from, to, GRAIN * pixel)) {
      const [label, detail, kind] = names[group.name];
      const bars = kinds.get(kind);
      const start = Math.max(group.start, from);
      const width = (Math.min(group.end, to) - start) / pixel;
      const others = group.count > 1 ? `the longest of ${group.count} here` : "";
      bars.base.push(start / scale);
      bars.x.push((Math.max(width - 1, 1) * pixel) / scale); // a pixel parts it from the next
      bars.y.push(row);
      bars.text.push(width < LEAST_LABELLED ? "" : shortened(label.replace("aten::", ""), (width - 8) / 6.5));
      bars.hovertext.push([label, detail, duration(group.length), others].filter(Boolean).join("<br>"));
    }
  });
  return [...kinds.values()];
}

// The text is escaped for Plotly, so an entity is one character.
function shortened(text, most) {
  const characters = text.match(/&\w+;|./gsu) ?? [];
  return characters.length <= most ? text : `${characters.slice(0, most - 1).join("")}…`;
}

async function drawTimeline(element, timeline) {
  const ends = timeline.tracks.flatMap(([, spans]) => spans.map(([start, length]) => start + length));
  const whole = ends.reduce((a, b) => Math.max(a, b), 1);
  const [scale, unit] = whole >= 1e6 ? [1e6, "ms"] : [1e3, "µs"];
  const titles = timeline.tracks.map(([title]) => title);

  function draw(from, to, dragmode) {
    const pixel = (to - from) / Math.max(element.clientWidth - 140, 200);
    return plot(element, barsInView(timeline, from, to, pixel, scale), {
      height: 90 + 26 * titles.length,
      barmode: "overlay",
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

  await draw(0, whole, "zoom");
  element.on("plotly_relayout", () => {
    const { xaxis, dragmode } = element.layout;
    const [from, to] = xaxis.range.map((edge) => edge * scale);
    const all = xaxis.autorange || to <= 0 || from >= whole;
    draw(all ? 0 : Math.max(from, 0), all ? whole : Math.min(to, whole), dragmode);
  });
}
