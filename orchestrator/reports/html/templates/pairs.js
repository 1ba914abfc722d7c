// The charts of two runs side by side.

function pairCharts({ old, new: now, gap, partedAt, resumedAt }, width) {
  const [theirs, own] = [pointsOf(old), pointsOf(now)], both = [...theirs, ...own];
  if (!both.length) return [element("p", { class: "quiet" }, "No step finished, so there are no curves.")];
  const last = d3.max(both, (point) => point.step), x = stepAxis(last, width);
  const parting = partingMarks({ partedAt, steps: last });
  const resumed = Plot.ruleX(resumedAt === null ? [] : [resumedAt], { stroke: TWIN, strokeDasharray: "1 3" });
  const oldAt = new Map(theirs.map((point) => [point.step, point.value]));
  const title = (point) => stepAndValue(point) + (oldAt.has(point.step) ? `\nOLD: ${number(oldAt.get(point.step))}` : "");
  const losses = Plot.plot({
    ...FRAME, width, height: 220, x, y: valueAxis(both.map((point) => point.value), "loss"),
    marks: [resumed, parting, curveMarks(now, title), twinLine(trendOf(old))],
  });
  const notes = [
    "solid: NEW · dashed: OLD",
    resumedAt !== null && `resumed at step ${resumedAt.toLocaleString("en")}`,
    (now?.means || old?.means) && "lines: running means · pale: NEW's single steps",
  ];
  const gaps = gap && Plot.plot({
    ...FRAME, width, height: 140, x, y: { label: "difference", labelArrow: false, grid: true, ticks: 3, tickFormat: number, inset: 6 },
    marks: [Plot.ruleY([0], { stroke: "#1c2330", strokeDasharray: "3 3" }), parting, curveMarks(gap)],
  });
  return [captioned("Loss", notes, losses), gap && captioned("NEW's loss minus OLD's", ["at the steps that both have"], gaps)];
}

document.querySelectorAll(".curves").forEach((holder, index) => {
  drawWhenNear(holder, () => pairCharts(data.pairs[index], holder.clientWidth));
});
