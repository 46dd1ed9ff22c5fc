// Sorting and searching. The handlers are the document's, so a panel that comes later has them too.

const SCALES = { "": 1, "%": 1, "×": 1, "µs": 1, ms: 1e3, s: 1e6, B: 1, kB: 1e3, MB: 1e6, GB: 1e9, TB: 1e12 };
const words = new Intl.Collator("en", { numeric: true });

function figureIn(text) {
  const found = /^[~<]?(-?[\d,]*\.?\d+(?:e[-+]\d+)?) ?(.*)$/.exec(text);
  return found ? found[1].replaceAll(",", "") * SCALES[found[2]] : NaN;
}

// Figures start with the largest and words with A. Cells with no figure stay last.
function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const rows = [...body.rows].map((row) => {
    const text = row.cells[header.cellIndex].textContent;
    return { row, text, figure: figureIn(text) };
  });
  const numeric = header.matches(".number") && rows.some(({ figure }) => !isNaN(figure));
  const sign = (header.ariaSort ? header.ariaSort === "ascending" : numeric) ? -1 : 1;
  rows.sort((a, b) =>
    numeric
      ? isNaN(a.figure) - isNaN(b.figure) || sign * (a.figure - b.figure) || 0
      : sign * words.compare(a.text, b.text),
  );
  for (const each of header.parentElement.cells) each.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  body.replaceChildren(...rows.map(({ row }) => row));
}

// A row stays if it has every word. "x" finds the × in a shape, and "*" the ∗ between two.
function search(input) {
  const plain = (text) => text.toLowerCase().replaceAll("×", "x").replaceAll("∗", "*").replaceAll("→", "->").replaceAll("µ", "u");
  const wanted = plain(input.value).split(/\s+/);
  const table = input.closest(".table");
  for (const row of table.querySelectorAll("tbody tr")) {
    const text = plain([...row.cells].map((cell) => cell.textContent).join(" "));
    row.hidden = !wanted.every((word) => text.includes(word));
  }
  const found = table.querySelector("tbody tr:not([hidden])");
  table.querySelector("[role=status]").textContent = found ? "" : `No row has “${input.value.trim()}”.`;
}

document.addEventListener("click", ({ target }) => {
  const header = target.closest("th:has(button)");
  if (header) sortBy(header);
  if (target.matches("td small")) target.classList.add("whole");
});
document.addEventListener("input", ({ target }) => target.type === "search" && search(target));
