// Wires the page: the open trial follows the address's fragment, so a link can point at one.

const pane = document.getElementById("trial"), matrix = document.getElementById("matrix");
const cells = new Map([...matrix.querySelectorAll(".cell")].map((cell) => [cell.hash.slice(1), cell]));

function openTrial(id) {
  matrix.querySelector("[aria-current]")?.removeAttribute("aria-current");
  pane.hidden = !setUpOf.has(id);
  if (pane.hidden) return;
  cells.get(setUpOf.get(id).find((other) => cells.has(other))).setAttribute("aria-current", "true");
  pane.replaceChildren(trialPane(id, pane.offsetWidth - 54));
  pane.scrollTop = 0;
}

function closeTrial() {
  location.hash = "#-"; // an empty fragment would scroll to the top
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

function fold(group) {
  group.querySelector("[aria-expanded]").setAttribute("aria-expanded", !group.classList.toggle("folded"));
}

function filterRows() {
  const words = document.getElementById("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const onlyTrouble = document.getElementById("only-trouble").checked;
  matrix.classList.toggle("filtered", onlyTrouble || words.length > 0);
  for (const group of matrix.tBodies) {
    const rows = [...group.querySelectorAll("tr:not(.tally)")];
    for (const row of rows) {
      const text = `${group.dataset.recipe} ${row.textContent}`.toLowerCase();
      const calm = !row.querySelector(".warned, .degraded, .broken, .error, .inconclusive");
      row.hidden = (onlyTrouble && calm) || !words.every((word) => text.includes(word));
    }
    group.hidden = rows.every((row) => row.hidden);
  }
}

function offerFigures(select) {
  const notes = new Map([...cells].map(([id, cell]) => [id, cell.querySelector("small").textContent]));
  const trials = Object.values(data.trials);
  select.append(new Option("Memory, or the fault", ""));
  Object.keys(data.figures).forEach((metric, index) => {
    if (trials.some((trial) => trial.figures?.[index])) select.append(new Option(figureLabel(metric), index));
  });
  select.addEventListener("change", () => {
    for (const [id, cell] of cells) {
      const note = select.value ? data.trials[id].figures?.[select.value] : notes.get(id);
      cell.querySelector("small").textContent = note ?? "";
    }
  });
}

// A chart is drawn when it scrolls into view, as a sweep may have hundreds of recipes.
function drawTradeoffs(container) {
  const recommended = new Set(data.recommended.flatMap((id) => setUpOf.get(id)));
  for (const found of data.tradeoffs) {
    const chosen = found.points.find((point) => recommended.has(point.id));
    const holder = container.appendChild(captioned(found.recipe, [chosen ? `★ ${chosen.label}` : "none recommended"]));
    new IntersectionObserver((entries, observer) => {
      if (!entries.some((entry) => entry.isIntersecting)) return;
      observer.disconnect();
      holder.append(tradeoffChart(found, Math.min(holder.clientWidth, 560), (id) => recommended.has(id)));
    }, { rootMargin: "2000px" }).observe(holder);
  }
  if (!data.tradeoffs.length) container.append("No trial has both a step time and a peak memory.");
}

document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-copy]")) copy(target);
  else if (target.matches("[data-close]")) closeTrial();
  else if (target.closest("[data-fold]")) fold(target.closest("tbody"));
});
document.addEventListener("keydown", ({ key }) => key === "Escape" && closeTrial());
for (const id of ["filter", "only-trouble"]) document.getElementById(id).addEventListener("input", filterRows);
addEventListener("hashchange", () => openTrial(location.hash.slice(1)));

// Where there is room beside the tables, the worst trial is open from the start.
const room = innerWidth >= 1200 && matrix.offsetWidth - 590 >= 190 + 119 * (matrix.tHead.rows[0].cells.length - 1);
const first = room && document.querySelector("#troubles a, #overview:not(:has(#troubles)) a");
openTrial((location.hash || first?.hash || "").slice(1));
offerFigures(document.getElementById("figure"));
drawTradeoffs(document.querySelector("#tradeoffs .charts"));
