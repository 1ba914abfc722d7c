// The table of verdicts: which rows it lists, and what its cells show.

const matrix = document.getElementById("matrix");
const cells = new Map([...matrix.querySelectorAll(".cell")].map((cell) => [cell.hash.slice(1), cell]));
const usualNotes = new Map([...cells].map(([id, cell]) => [id, cell.querySelector("small").textContent]));
const ownWords = new Map([...cells.values()].map((cell) => [cell, cell.dataset.own.split(" ")]));
const wholeWords = new Set([...[...ownWords.values()].flat(), ...Object.keys(data.signs), ...Object.keys(data.formats).flatMap((mode) => [mode, mode.split("-")[0]])]);
const controls = {
  show: document.getElementById("figure"),
  filter: document.getElementById("filter"),
  onlyTrouble: document.getElementById("only-trouble"),
};

const cellOf = (id) => cells.get(setUpOf.get(id)?.find((other) => cells.has(other)));

function offerFigures() {
  const trials = Object.values(data.trials);
  controls.show.append(new Option("Memory, or the fault", ""));
  data.figures.forEach((figure, index) => {
    if (trials.some((trial) => trial.figures?.[index])) controls.show.append(new Option(figureLabel(figure), figure.metric));
  });
}

function showFigure(metric) {
  const index = data.figures.findIndex((figure) => figure.metric === metric), figure = data.figures[index];
  document.getElementById("meaning").textContent = figure?.meaning ?? "";
  for (const [id, cell] of cells) {
    const note = figure ? data.trials[id].figures?.[index] : usualNotes.get(id);
    cell.querySelector("small").textContent = note ?? "";
  }
}

// A mode, a verdict or a setting must be the cell's own. Any other word may stand anywhere in it.
function matches(cell, word) {
  return wholeWords.has(word) ? ownWords.get(cell).includes(word) : `${cell.dataset.own} ${cell.dataset.search}`.includes(word);
}

// One cell must match every word, so "bf16 broken" finds the rows that broke in bf16.
function filterRows({ filter, onlyTrouble }) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  matrix.classList.toggle("filtered", onlyTrouble || words.length > 0);
  for (const cell of cells.values()) {
    cell.classList.toggle("unmatched", !words.every((word) => matches(cell, word)));
  }
  const wanted = onlyTrouble ? ".cell.troubled:not(.unmatched)" : ".cell:not(.unmatched)";
  for (const group of matrix.tBodies) {
    for (const row of group.querySelectorAll("tr:not(.tally)")) row.hidden = !row.querySelector(wanted);
    group.hidden = !group.querySelector(wanted);
  }
  document.getElementById("no-match").hidden = Boolean(matrix.querySelector(wanted));
}

function unfold(recipes) {
  for (const button of matrix.querySelectorAll("[aria-expanded]")) {
    const group = button.closest("tbody"), open = recipes.includes(group.dataset.recipe);
    group.classList.toggle("folded", !open);
    button.setAttribute("aria-expanded", open);
  }
}

function showMatrix(view) {
  const offered = [...controls.show.options].some((option) => option.value === view.show);
  controls.show.value = offered ? view.show : "";
  controls.onlyTrouble.checked = view.onlyTrouble;
  if (controls.filter.value !== view.filter) controls.filter.value = view.filter; // or the caret would jump
  showFigure(controls.show.value);
  filterRows(view);
  unfold(view.unfolded);
  matrix.querySelector("[aria-current]")?.removeAttribute("aria-current");
  cellOf(view.trial)?.setAttribute("aria-current", "true");
}
