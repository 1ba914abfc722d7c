// Wires the page: whatever the reader does changes the address, and the page follows the address.

const pane = document.getElementById("trial");
let openId = "", opener = null;

function showTrial(id, takeFocus) {
  if (id === openId) return;
  const last = openId;
  openId = id;
  pane.hidden = !id;
  if (id) {
    pane.replaceChildren(setUpOf.has(id) ? trialPane(id, pane.offsetWidth - 54) : unknownTrialPane(id));
    pane.scrollTop = 0;
  }
  if (takeFocus) (id ? pane : opener ?? cellOf(last))?.focus({ preventScroll: true });
}

function followAddress({ takeFocus }) {
  const view = currentView();
  showMatrix(view);
  showTrial(view.trial, takeFocus);
}

// Opening or closing a trial is a step that Back undoes.
function goToTrial(id) {
  if (id !== openId) location.hash = addressWith({ trial: id });
  else if (id) pane.focus({ preventScroll: true });
}

function adjustView(changes) {
  history.replaceState(null, "", addressWith(changes));
  followAddress({ takeFocus: false });
}

function toggleFold(recipe) {
  const { unfolded } = currentView();
  adjustView({ unfolded: unfolded.includes(recipe) ? unfolded.filter((other) => other !== recipe) : [...unfolded, recipe] });
}

async function copy(button) {
  const code = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch { // a page served over plain HTTP has no clipboard
    getSelection().selectAllChildren(code);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function drawTradeoffs(container) {
  const recommended = new Set(data.recommended.flatMap((id) => setUpOf.get(id)));
  for (const found of data.tradeoffs) {
    const chosen = found.points.filter((point) => recommended.has(point.id));
    const note = chosen.length === 1 ? `★ ${chosen[0].label}` : `${chosen.length || "none"} recommended`;
    const holder = container.appendChild(captioned(found.recipe, [note]));
    drawWhenNear(holder, () => [tradeoffChart(found, Math.min(holder.clientWidth, 560), (id) => recommended.has(id), goToTrial)]);
  }
  if (!data.tradeoffs.length) container.append("No trial has both a step time and a peak memory.");
}

// Where there is room beside the tables, the worst trial is open from the start.
function firstTrial() {
  const link = document.querySelector("#troubles a, #outlooks a, #spikes a") ?? document.querySelector("#overview a");
  pane.hidden = false;
  const room = getComputedStyle(pane).position === "sticky" && matrix.offsetWidth <= matrix.parentElement.clientWidth;
  pane.hidden = true;
  return room && link ? link.hash.slice(1) : "";
}

// In a narrow window the pane lies over the page, where the focus could not be seen.
function keepFocusInPane(event) {
  if (pane.hidden || getComputedStyle(pane).position !== "fixed") return;
  const stops = [...pane.querySelectorAll("a[href], button, summary")], [first, last] = [stops[0], stops.at(-1)];
  const leaves = event.shiftKey ? [pane, first] : [last];
  if (pane.contains(document.activeElement) && !leaves.includes(document.activeElement)) return;
  event.preventDefault();
  (event.shiftKey ? last : first).focus();
}

document.addEventListener("click", (event) => {
  const { target } = event, link = target.closest("a");
  if (link && !event.ctrlKey && !event.metaKey && !event.shiftKey) {
    event.preventDefault(); // the link's own address would drop the filters
    if (!pane.contains(link)) opener = link;
    goToTrial(link.getAttribute("href").slice(1));
  } else if (target.matches("[data-copy]")) copy(target);
  else if (target.matches("[data-close]")) goToTrial("");
  else if (target.closest("[data-fold]")) toggleFold(target.closest("tbody").dataset.recipe);
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") goToTrial("");
  else if (event.key === "Tab") keepFocusInPane(event);
});
document.querySelector(".controls").addEventListener("input", () => {
  adjustView({ show: controls.show.value, filter: controls.filter.value, onlyTrouble: controls.onlyTrouble.checked });
});
addEventListener("hashchange", () => followAddress({ takeFocus: true }));

offerFigures();
if (location.hash) followAddress({ takeFocus: Boolean(currentView().trial) });
else adjustView({ trial: firstTrial() });
drawTradeoffs(document.querySelector("#tradeoffs .charts"));
document.querySelectorAll(".reach").forEach((holder, index) => drawWhenNear(holder, () => reachChart(data.reaches[index])));
