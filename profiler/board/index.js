// TensorBoard calls render() in a frame of its own. Names are only ever set as text.

const STYLE = `
  body { display: flex; flex-direction: column; height: 100vh; margin: 0; font: 14px system-ui, sans-serif; }
  header { display: flex; gap: .75rem; align-items: center; padding: .5rem 1.5rem; border-bottom: 1px solid #8884; }
  select { min-width: 0; padding: .25rem; font: inherit; }
  iframe { flex: 1; border: 0; }
`;

const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

// The chosen run lives in TensorBoard's address, as #fuseprof&run=PATH.
const RUN = /&run=([^&]*)/;

function pathInAddress() {
  return new URLSearchParams(parent.location.hash.slice(1)).get("run");
}

function putInAddress(path, how) {
  const hash = parent.location.hash.replace(RUN, "") || "#fuseprof";
  const address = new URL(parent.location);
  address.hash = `${hash}&run=${encodeURIComponent(path)}`;
  parent.history[how](parent.history.state, "", address);
}

const casePicker = (frame) => frame.contentDocument?.getElementById("case");

// A case is found by its name, since a run that grows can give it another number.
function pickCase(frame, name) {
  const option = [...(casePicker(frame)?.options ?? [])].find(({ text }) => text === name);
  if (!option) return;
  option.selected = true;
  casePicker(frame).dispatchEvent(new Event("change"));
}

export async function render() {
  const picker = make("select", { ariaLabel: "Run or trace" });
  const refresh = make("button", { textContent: "Refresh" });
  const save = make("a", { textContent: "Save this page", download: "report.html" });
  const status = make("span", { role: "status" });
  const faults = make("span");
  let frame = make("iframe", { hidden: true });
  const header = make("header");
  header.append(picker, refresh, save, status, faults);
  document.head.append(make("style", { textContent: STYLE }));
  document.body.append(header, frame);

  // Each report gets a new frame. Navigating the old one would add to the browser's history.
  function show(path, pickedCase) {
    picker.value = path;
    const next = make("iframe", { title: "Report", hidden: !picker.value });
    save.hidden = !picker.value;
    if (picker.value) {
      status.textContent = "Reading…";
      next.onload = () => {
        status.textContent = "";
        pickCase(next, pickedCase);
      };
      next.src = save.href = `report?${new URLSearchParams({ path })}`;
    } else status.textContent = path ? `The log folder has no ${path}.` : "The log folder has no run or trace.";
    frame.replaceWith(next);
    frame = next;
  }

  async function list() {
    let entries;
    try {
      const response = await fetch("entries");
      if (!response.ok) throw new Error(`status ${response.status}`);
      entries = await response.json();
    } catch (error) {
      status.textContent = `Cannot list the runs (${error.message}). Check that TensorBoard is still running.`;
      return;
    }
    const all = (wanted) => entries.filter(({ kind }) => kind === wanted);
    const groups = {
      "Runs, latest first": all("run").sort((a, b) => b.modified - a.modified),
      Traces: all("trace"),
      "Unreadable: pick one to see why": all("unreadable"),
    };
    const count = all("unreadable").length;
    faults.textContent = count ? `${count} unreadable ${count > 1 ? "files are" : "file is"} at the end of the list.` : "";
    const chosen = picker.value;
    picker.replaceChildren();
    for (const [label, members] of Object.entries(groups)) {
      const group = make("optgroup", { label });
      for (const { path } of members) group.append(new Option(path.replace(/\/run\.json$/, ""), path));
      if (members.length) picker.append(group);
    }
    const path = pathInAddress() ?? (chosen || picker.value);
    if (path) putInAddress(path, "replaceState");
    show(path, path === chosen ? casePicker(frame)?.selectedOptions[0]?.text : undefined);
  }

  // TensorBoard's own switch marks its body. A frame takes its colour scheme from its element.
  function follow() {
    const dark = parent.document.body.classList.contains("dark-mode");
    document.documentElement.style.colorScheme = dark ? "dark" : "light";
  }
  new MutationObserver(follow).observe(parent.document.body, { attributeFilter: ["class"] });
  follow();

  picker.onchange = () => {
    putInAddress(picker.value, "pushState");
    show(picker.value);
  };
  parent.addEventListener("popstate", () => {
    const path = pathInAddress();
    if (path && path !== picker.value) show(path);
  });
  refresh.onclick = list;
  await list();
}
