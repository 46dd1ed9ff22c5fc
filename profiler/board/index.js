// TensorBoard calls render() in a frame of its own. Names are only ever set as text.

const STYLE = `
  body { display: flex; flex-direction: column; height: 100vh; margin: 0; font: 14px system-ui, sans-serif; }
  header { display: flex; gap: .75rem; align-items: center; padding: .5rem 1.5rem; border-bottom: 1px solid #8884; }
  select { min-width: 0; padding: .25rem; font: inherit; }
  iframe { flex: 1; border: 0; }
`;

const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

export async function render() {
  const picker = make("select", { ariaLabel: "Run or trace" });
  const refresh = make("button", { textContent: "Refresh" });
  const save = make("a", { textContent: "Save this page", download: "report.html" });
  const status = make("span", { role: "status" });
  const frame = make("iframe", { title: "Report", onload: () => (status.textContent = "") });
  const header = make("header");
  header.append(picker, refresh, save, status);
  document.head.append(make("style", { textContent: STYLE }));
  document.body.append(header, frame);

  function show() {
    save.hidden = frame.hidden = !picker.value;
    status.textContent = picker.value ? "Reading…" : "The log folder has no run or trace.";
    if (picker.value) frame.src = save.href = `report?${new URLSearchParams({ path: picker.value })}`;
  }

  async function list() {
    const chosen = picker.value;
    const entries = await (await fetch("entries")).json();
    const runs = entries.filter(({ kind }) => kind === "run").sort((a, b) => b.modified - a.modified);
    const groups = { "Runs, latest first": runs, Traces: entries.filter(({ kind }) => kind === "trace") };
    picker.replaceChildren();
    for (const [label, members] of Object.entries(groups)) {
      const group = make("optgroup", { label });
      for (const { path } of members) {
        group.append(new Option(path.replace(/\/run\.json$/, ""), path, false, path === chosen));
      }
      if (members.length) picker.append(group);
    }
    show();
  }

  // TensorBoard's own switch marks its body. A frame takes its colour scheme from its element.
  function follow() {
    const dark = parent.document.body.classList.contains("dark-mode");
    document.documentElement.style.colorScheme = dark ? "dark" : "light";
  }
  new MutationObserver(follow).observe(parent.document.body, { attributeFilter: ["class"] });
  follow();

  picker.onchange = show;
  refresh.onclick = list;
  await list();
}
