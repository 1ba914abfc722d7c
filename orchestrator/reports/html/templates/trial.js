// The pane that shows one trial.

const setUpOf = new Map(data.setUps.flatMap((ids) => ids.map((id) => [id, ids])));

function seedTabs(id) {
  const tab = (other) => {
    const { verdict, seed } = data.trials[other];
    return element("a", { href: `#${other}`, "aria-current": other === id, title: verdict }, verdictLabel(verdict, `seed ${seed}`));
  };
  return setUpOf.get(id).length > 1 && element("nav", { "aria-label": "Seeds" }, setUpOf.get(id).map(tab), element("small", {}, "the same set-up on each seed"));
}

function faultBox({ fault, verdict }) {
  if (!fault) return null;
  const where = [fault.op, `${fault.phase}, step ${fault.step}`].filter(Boolean).join(" · ");
  return element("div", { class: `box fault ${verdict}` },
    element("h3", {}, fault.place),
    element("p", { class: "quiet" }, where, fault.source && [" · ", element("code", {}, fault.source)]),
    element("p", {}, fault.message));
}

function findingBox({ severity, heading, message, cure }) {
  return element("div", { class: `box ${severity === "fault" ? "broken" : "inconclusive"}` },
    element("h3", {}, `⚑ ${severity === "fault" ? "Finding" : "Note"}: ${heading}`),
    element("p", {}, message),
    element("p", {}, element("b", {}, "Cure: "), cure));
}

function spikeBox({ heading, account, cure }) {
  return element("div", { class: "box spike degraded" },
    element("h3", {}, heading),
    element("p", {}, account),
    cure && element("p", {}, element("b", {}, "Cure: "), cure));
}

function outlookBox({ outlook }) {
  return outlook && element("div", { class: "box outlook" },
    element("h3", {}, `${data.signs.outlook} Outlook: ${outlook.place}`),
    element("p", { class: "quiet" }, `expected within ${outlook.within.toLocaleString("en")} steps, so it is not recommended`),
    element("p", {}, outlook.message));
}

function fixBox({ fix, next }) {
  if (!fix) return next && element("p", {}, "Next: ", copyable(next));
  return element("div", { class: `box fix ${fix.copy ? "stable" : ""}` },
    element("h3", {}, fix.copy ? "Fix" : "No fix was found"),
    element("p", {}, fix.summary, fix.plan && [" For the script's next start, its plan is ", element("code", {}, fix.plan), "."]),
    fix.copy && element("p", {}, copyable(fix.copy)),
    element("small", {}, fix.notes),
    fix.tried.length > 0 && element("small", {}, `Tried, and not enough alone: ${fix.tried.join("; ")}`));
}

function figureLabel({ metric, label }) {
  return metric === "step_seconds" ? document.body.dataset.timeLabel : label;
}

function figureList({ figures = [], validation = {} }) {
  const shown = [
    ...data.figures.map((figure, index) => ({ label: figureLabel(figure), meaning: figure.meaning, value: figures[index] })),
    ...Object.entries(validation).map(([name, value]) => ({ label: `Validation ${name}`, value })),
  ].filter((figure) => figure.value);
  const item = ({ label, meaning = false, value }) => element("div", { title: meaning }, element("dt", {}, label), element("dd", {}, value));
  const meanings = shown.filter((figure) => figure.meaning).map(({ label, meaning }) => element("small", {}, element("b", {}, label), `. ${meaning}`));
  return [
    element("dl", { class: "figures" }, shown.map(item)),
    meanings.length > 0 && element("details", {}, element("summary", {}, "What these figures mean"), meanings),
  ];
}

function nonFiniteNote(curve) {
  const first = pointsOf(curve).find((point) => !isFinitePoint(point));
  return first && `✕ non-finite, first at step ${first.step.toLocaleString("en")}`;
}

function curveCharts(trial, width) {
  const { curves } = trial, twin = data.trials[trial.twin];
  if (!curves) return [trial.verdict !== "unfinished" && element("p", { class: "quiet" }, "No step finished, so there are no curves.")];
  const notes = [
    twin?.curves && `solid: this trial · dashed: its ${twin.precision} twin`,
    curves.loss.means && `lines: means over ${curves.window} steps · pale: single steps`,
    Number.isFinite(curves.tolerance) && `band: twin ± ${number(+curves.tolerance.toPrecision(2))}`,
    nonFiniteNote(curves.loss),
    trial.spikes && "▾ a spike that is described above",
    curves.stride > 1 && `one step in ${curves.stride} was kept`,
    curves.loss.thinned && `${curves.steps.toLocaleString("en")} steps, thinned to their highs and lows`,
  ];
  const charts = [captioned("Loss", notes, lossChart(trial, twin, width))];
  const judged = `the verdict holds the mean of the last ${curves.window} steps against the band`;
  if (curves.gap) charts.push(captioned("Loss minus the twin's", [judged, curves.endsBelow && "it ends below the band, and a lower loss is no fault"], gapChart(curves, width)));
  if (curves.lost) charts.push(captioned("Lost updates", ["the share of the weights with a gradient that an update left unchanged"], lostChart(curves, width)));
  if (curves.steps > 1) {
    const each = curves.lossScale ? (width - 16) / 2 : width;
    charts.push(element("div", { class: "pair" },
      captioned("Gradient norm", [nonFiniteNote(curves.gradNorm) ?? "finite at every step shown"], stepChart(curves.gradNorm, each, "norm")),
      curves.lossScale && captioned("Loss scale", ["halves after each skipped step"], stepChart(curves.lossScale, each, "scale", true))));
  }
  return charts;
}

function layerCharts(trial, width) {
  if (!trial.layers) return [];
  const layers = layersOf(trial), has = (key) => layers.some((layer) => layer[key]);
  const format = data.formats[trial.precision];
  const scale = pointsOf(trial.curves?.lossScale).at(-1)?.value ?? 1;
  const notes = [
    has("activation") && "● the largest finite value that a module put out",
    format.label === "fp16" && "a value above the red line overflows, inside a module too, and is then not drawn",
    trial.healed && "once healed, a module runs in fp32, where it may pass that line",
    has("otherFormat") && "▲ in another format",
    has("twin") && `○ in the ${data.trials[trial.twin]?.precision ?? "fp32"} twin`,
    format.label !== "fp16" && `${format.label} holds ${number(format.smallest)} to ${number(format.largest)}`,
    layers.length < trial.layers.count && `the ${layers.length} most extreme of ${trial.layers.count} modules`,
  ];
  const scaled = ["RMS to largest, at the last probe", scale !== 1 && `times the loss scale of ${number(scale)}`, has("otherFormat") && "grey: in another format"];
  return [
    (has("activation") || has("twin")) && captioned("Activations, module by module", notes, activationChart(trial, layers, width)),
    has("rms") && captioned("Gradients, module by module", scaled, gradientChart(trial, layers, scale, width)),
  ];
}

const PRODUCTS_SHOWN = 8;

function productErrors({ quantised }) {
  if (!quantised) return [];
  const { limit, count, rows, leftOut } = quantised, percent = (share) => `${(100 * share).toFixed(1)}%`;
  // The limit is in the middle of every bar.
  const row = ([module, product, error, flushed, saturated]) => element("div",
    { class: `product ${error > limit ? "degraded" : "stable"}`, title: `${percent(flushed)} flushed to zero, ${percent(saturated)} saturated` },
    element("span", {}, element("code", {}, module), element("small", {}, product)),
    element("span", { class: "bar" }, element("i", { style: `width: ${Math.min(100, 50 * error / limit)}%` })),
    element("span", {}, `${error > limit ? `${data.signs.degraded} ` : ""}${percent(error)}`));
  const notes = [
    "the median row of its worst product",
    `line: the limit of ${percent(limit)}`,
    rows.length < count && `the worst ${rows.length} of ${count} layers`,
  ];
  const rest = rows.slice(PRODUCTS_SHOWN);
  const bars = element("div", {},
    rows.slice(0, PRODUCTS_SHOWN).map(row),
    rest.length > 0 && element("details", {}, element("summary", {}, `${rest.length} more`), rest.map(row)));
  const skipped = ([reason, total, names]) => element("details", {},
    element("summary", {}, `${total} not quantised: ${reason}`),
    element("small", {}, names.join(", "), total > names.length && ", …"));
  return [rows.length > 0 && captioned("Quantisation error, layer by layer", notes, bars), ...leftOut.map(skipped)];
}

const titleBar = (title) => element("div", { class: "title" }, element("h2", {}, title), element("button", { "data-close": "" }, "Close"));

function unknownTrialPane(id) {
  return element("div", {},
    titleBar("No such trial"),
    element("p", {}, "This report has no trial ", element("code", {}, id), ". The link may be for another sweep, or from before the recipe or its settings changed."));
}

function trialPane(id, width) {
  const trial = data.trials[id];
  return element("div", {},
    titleBar(trial.title),
    trial.healed
      ? element("p", {}, verdictLabel("healed"), ` At step ${trial.healed.step.toLocaleString("en")}. The script as it stands is ${trial.verdict}: ${trial.reason}`)
      : element("p", {}, verdictLabel(trial.verdict), ` ${trial.reason ?? ""}`),
    (trial.unseen ?? []).map((line) => element("p", { class: "warning" }, `◌ Skipped check ${line}`)),
    seedTabs(id),
    (trial.findings ?? []).map(findingBox),
    faultBox(trial),
    (trial.spikes ?? []).map(spikeBox),
    outlookBox(trial),
    fixBox(trial),
    (trial.warnings ?? []).map((warning) => element("p", { class: "warning" }, `⚠ ${warning}`)),
    trial.log && element("p", {}, "What it printed, with its traceback, is in ", element("code", {}, trial.log), " in the sweep's folder."),
    figureList(trial),
    trial.launchBound && element("small", {}, "The predicted time is mostly that of launching kernels, as the model is small."),
    productErrors(trial),
    curveCharts(trial, width),
    layerCharts(trial, width),
    element("p", {}, element("small", {},
      `Trial ${id}`,
      trial.emulated && " · emulated on a CPU",
      trial.data && ` · trained on ${trial.data}`,
      trial.twin in data.trials && [" · ", element("a", { href: `#${trial.twin}` }, "open its twin")])));
}
