// Draws the charts that show, and switches between the cases.

const picker = document.getElementById("case");
let unpacked;
let drawing = 0;

async function drawCharts() {
  drawing += 1;
  document.body.ariaBusy = "true";
  for (const figure of document.querySelectorAll("figure:not(.drawn)")) {
    if (figure.closest("[hidden]")) continue;
    figure.classList.add("drawn");
    const element = figure.querySelector(".chart");
    const data = JSON.parse(figure.querySelector("script").textContent);
    Plotly.purge(element);
    const draw = { timeline: drawTimeline, memory: drawMemory }[figure.dataset.kind];
    await (draw ? draw(element, data) : plot(element, data.data, data.layout));
    element.on("plotly_click", ({ points: [{ customdata }] }) => customdata === undefined || goToCase(customdata));
  }
  document.body.ariaBusy = String(--drawing > 0);
}

async function unpack() {
  const bytes = Uint8Array.from(atob(document.getElementById("packed").textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function showCase() {
  const panels = document.getElementById("panels");
  const present = () => panels.querySelector(`[data-panel="${picker.value}"]`);
  const packed = present() ? null : await (unpacked ??= unpack());
  if (!present()) {
    const panel = panels.appendChild(document.createElement("div"));
    panel.dataset.panel = picker.value;
    panel.innerHTML = packed[picker.value]; // escaped by the same template as the rest
  }
  for (const panel of panels.children) panel.hidden = panel.dataset.panel !== picker.value;
  for (const row of document.querySelectorAll("[data-case]")) {
    row.ariaCurrent = row.dataset.case === picker.value ? "true" : null;
  }
  await drawCharts();
}

async function goToCase(number) {
  picker.value = number;
  await showCase();
  picker.closest("section").scrollIntoView();
}

function pickRow({ target, type, key }) {
  const row = target.closest("[data-case]");
  if (!row || (type === "keydown" && key !== "Enter") || !getSelection().isCollapsed) return;
  goToCase(row.dataset.case);
}

// In TensorBoard, Back goes from run to run, so a jump to a section must leave no history.
function jumpInFrame(event) {
  if (window === top || !event.target.hash) return;
  event.preventDefault();
  document.getElementById(event.target.hash.slice(1)).scrollIntoView();
}

document.querySelector("nav").addEventListener("click", jumpInFrame);
picker?.addEventListener("change", showCase);
document.addEventListener("click", pickRow);
document.addEventListener("keydown", pickRow);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const figure of document.querySelectorAll("figure")) figure.classList.remove("drawn");
  drawCharts();
});
// After Back, a browser restores the picker's choice and the searches late, and with no event.
addEventListener("pageshow", () =>
  setTimeout(() => {
    if (picker) showCase();
    for (const input of document.querySelectorAll("input[type=search]")) if (input.value) search(input);
  }),
);
(picker ? showCase : drawCharts)();
