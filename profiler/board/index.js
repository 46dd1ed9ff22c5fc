// TensorBoard calls render() in a frame of its own. Names are only ever set as text.

const STYLE = `
  body { display: flex; flex-direction: column; height: 100vh; margin: 0; font: 14px system-ui, sans-serif; }
  header { display: flex; gap: .75rem; align-items: center; padding: .5rem 1.5rem; border-bottom: 1px solid #8884; }
  select { min-width: 0; padding: .25rem; font: inherit; }
  iframe { flex: 1; border: 0; }
`;

const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

// The choice lives in TensorBoard's address, as #fuseprof&run=PATH&against=PATH.
const CHOICE = /&(run|against)=[^&]*/g;

const inAddress = (key) => new URLSearchParams(parent.location.hash.slice(1)).get(key);

function putInAddress(path, against, how) {
  const hash = parent.location.hash.replace(CHOICE, "") || "#fuseprof";
  const address = new URL(parent.location);
  address.hash = `${hash}&run=${encodeURIComponent(path)}${against ? `&against=${encodeURIComponent(against)}` : ""}`;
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
  const baseline = make("select", { ariaLabel: "Compare with" });
  const refresh = make("button", { textContent: "Refresh" });
  const save = make("a", { textContent: "Save this page", download: "report.html" });
  const status = make("span", { role: "status" });
  const faults = make("span");
  let frame = make("iframe", { hidden: true });
  const header = make("header");
  header.append(picker, baseline, refresh, save, status, faults);
  document.head.append(make("style", { textContent: STYLE }));
  document.body.append(header, frame);

  // Each report gets a new frame. Navigating the old one would add to the browser's history.
  function show(path, against, pickedCase) {
    picker.value = path;
    baseline.value = against;
    const missing = picker.value ? baseline.value !== against && against : path;
    const next = make("iframe", { title: "Report", hidden: Boolean(missing || !path) });
    save.hidden = next.hidden;
    if (!next.hidden) {
      status.textContent = "Reading…";
      next.onload = () => {
        status.textContent = "";
        pickCase(next, pickedCase);
      };
      next.src = save.href = `report?${new URLSearchParams(against ? { path, against } : { path })}`;
    } else status.textContent = missing ? `The log folder has no ${missing}.` : "The log folder has no run or trace.";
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
    const [chosen, compared] = [picker.value, baseline.value];
    picker.replaceChildren();
    baseline.replaceChildren(new Option("Compare with…", ""));
    for (const [label, members] of Object.entries(groups)) {
      const group = make("optgroup", { label });
      for (const { path } of members) group.append(new Option(path.replace(/\/run\.json$/, ""), path));
      if (!members.length) continue;
      picker.append(group);
      if (members[0].kind !== "unreadable") baseline.append(group.cloneNode(true));
    }
    const path = inAddress("run") ?? (chosen || picker.value);
    const against = inAddress("run") ? (inAddress("against") ?? "") : compared;
    if (path) putInAddress(path, against, "replaceState");
    show(path, against, path === chosen ? casePicker(frame)?.selectedOptions[0]?.text : undefined);
  }

  // TensorBoard's own switch marks its body. A frame takes its colour scheme from its element.
  function follow() {
    const dark = parent.document.body.classList.contains("dark-mode");
    document.documentElement.style.colorScheme = dark ? "dark" : "light";
  }
  new MutationObserver(follow).observe(parent.document.body, { attributeFilter: ["class"] });
  follow();

  picker.onchange = baseline.onchange = () => {
    putInAddress(picker.value, baseline.value, "pushState");
    show(picker.value, baseline.value);
  };
  parent.addEventListener("popstate", () => {
    const [path, against] = [inAddress("run"), inAddress("against") ?? ""];
    if (path && (path !== picker.value || against !== baseline.value)) show(path, against);
  });
  refresh.onclick = list;
  await list();
}
