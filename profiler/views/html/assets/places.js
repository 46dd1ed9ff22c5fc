// Leads from a convolution's or a module's row to its kernels and its spans, and from the memory to its owners.

const ROOM = 0.15; // The view extends beyond the picked spans by this share of their length.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The timeline's names are escaped for Plotly.
const unescaped = (text) => text.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");

// A module's row stands for the modules inside it too.
function spansOf({ conv, module }, { tracks, owners }) {
  const isOwn = owners.map(([key, path]) => (conv ? key === conv : path === module || path?.startsWith(`${module}.`)));
  return tracks.map(([, spans]) => spans.filter(([, , , owner]) => isOwn[owner]));
}

// On a CPU there are no kernels, so the ops are listed, each with the time of those inside it.
function kernelTable(spans, names) {
  const kernels = spans.filter(([, , name]) => names[name][2] !== "op");
  const rows = new Map();
  for (const [, length, name] of kernels.length ? kernels : spans) {
    const [calls, total] = rows.get(name) ?? [0, 0];
    rows.set(name, [calls + 1, total + length]);
  }
  const line = (tag, first, ...figures) =>
    element("tr", {}, element(tag, { className: "text" }, ...first), ...figures.map((text) => element(tag, { className: "number" }, text)));
  const body = [...rows]
    .sort(([, a], [, b]) => b[1] - a[1])
    .map(([name, [calls, total]]) => {
      const [label, detail] = names[name].map(unescaped);
      return line("td", [label, element("small", {}, detail === label ? "" : detail)], String(calls), duration(total));
    });
  const head = line("th", [kernels.length ? "kernel" : "op, with those inside it"], "calls on the timeline", "total");
  return element("div", { className: "rows" }, element("table", {}, element("thead", {}, head), element("tbody", {}, ...body)));
}

async function showPlace(row) {
  // A row outside the cases' panels is about the case that the page opened on.
  if (picker && !row.closest("[data-panel]")) await goToCase(picker.querySelector("[selected]").value);
  const chart = [...document.querySelectorAll("[data-kind=timeline] .chart")].find((it) => !it.closest("[hidden]"));
  const picked = chart?.timeline ? spansOf(row.dataset, chart.timeline) : [];
  const spans = picked.flat();
  row.closest(".table").querySelector("[role=status]").textContent = spans.length ? "" : "The timeline has no span of that row.";
  if (!spans.length) return;
  const from = spans.reduce((least, [start]) => Math.min(least, start), Infinity);
  const to = spans.reduce((most, [start, length]) => Math.max(most, start + length), 0);
  const box = chart.parentElement.querySelector(".picked");
  const title = [...row.cells].find((cell) => cell.matches(".text")).firstChild.textContent;
  const clear = element("button", { textContent: "Show everything" });
  clear.onclick = () => {
    box.hidden = true;
    chart.picked = [];
    chart.show(0, Infinity);
  };
  box.replaceChildren(element("p", {}, element("b", {}, title), clear), kernelTable(spans, chart.timeline.names));
  box.hidden = false;
  chart.picked = picked;
  await chart.show(from - ROOM * (to - from) - 1, to + ROOM * (to - from) + 1);
  chart.parentElement.scrollIntoView();
}

function pickPlace({ target, type, key }) {
  const row = target.closest("[data-conv], [data-module]");
  if (row && (type === "click" || key === "Enter") && getSelection().isCollapsed) showPlace(row);
  const fold = type === "click" && target.closest("[data-kind=memory] .draglayer")?.closest("figure").nextElementSibling;
  if (fold?.matches?.(".fold")) {
    fold.open = true;
    fold.scrollIntoView({ block: "nearest" });
  }
}

document.addEventListener("click", pickPlace);
document.addEventListener("keydown", pickPlace);
