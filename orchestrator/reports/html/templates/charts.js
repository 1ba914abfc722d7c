// Every chart, drawn with Observable Plot.

const OWN = "#1f5fbf", TWIN = "#5b6575", BAD = "#c01820", GOOD = "#14663a";
const TONES = { degraded: "#b06f00", outlook: "#b06f00", broken: BAD };
const FRAME = { marginLeft: 56, marginRight: 12, marginTop: 22, style: { fontSize: "11px" } };
const HALO = { stroke: "white", strokeWidth: 4 };

function number(value) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "nan" : value > 0 ? "inf" : "-inf";
  const size = Math.abs(value);
  return d3.format(size && (size < 1e-4 || size >= 1e6) ? ".2~e" : ",.6~r")(value);
}

function pointsOf(curve) {
  if (!curve) return [];
  const steps = curve.steps && unpacked(curve.steps);
  return Array.from(unpacked(curve.values), (value, index) => ({ step: steps ? steps[index] : index, value }));
}

const isFinitePoint = (point) => Number.isFinite(point.value);
const orGap = (value) => (Number.isFinite(value) ? value : NaN);

function stepAxis(last, width) {
  const end = Math.max(last, 1);
  const ticks = d3.ticks(0, end, width / 90).filter(Number.isInteger);
  return { label: "step", labelArrow: false, domain: [0, end], ticks, tickFormat: d3.format("~s"), inset: 6 };
}

// Logarithmic where the values span so much that a spike would flatten the rest.
function valueAxis(values, label) {
  const finite = values.filter(Number.isFinite);
  const [low = 0, high = 1] = d3.extent(finite);
  const axis = { label, labelArrow: false, grid: true, tickFormat: number, insetTop: 10 };
  if (low > 0 && high > 100 * low) return { ...axis, ...decades(low, high) };
  const margin = low === high ? Math.abs(low) / 10 || 1 : 0;
  return { ...axis, domain: [low - margin, high + margin], nice: 4, ticks: finite.length ? 4 : [] };
}

function decades(low, high) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const powers = d3.ticks(first, last, 4).filter(Number.isInteger);
  return { type: "log", domain: [10 ** first, 10 ** last], ticks: powers.map((power) => 10 ** power) };
}

// What a curve's line follows: its steps, or for a long one their running mean.
const trendOf = (curve) => pointsOf(curve?.means ?? curve);

const stepAndValue = (point) => `step ${point.step.toLocaleString("en")}: ${number(point.value)}`;

// A non-finite step has no height, so it is a cross on the top edge, and the line breaks there.
function curveMarks(curve, title = stepAndValue) {
  const points = pointsOf(curve), broken = points.filter((point) => !isFinitePoint(point));
  const line = { x: "step", y: (point) => orGap(point.value) };
  const alone = points.filter((_, index) => ![points[index - 1], points[index + 1]].some((p) => p && isFinitePoint(p)));
  return [
    Plot.ruleX(broken, { x: "step", stroke: BAD, strokeOpacity: 0.25 }),
    curve?.means && Plot.line(points, { ...line, stroke: OWN, strokeOpacity: 0.2, strokeWidth: 0.6, className: "steps" }),
    Plot.line(trendOf(curve), { ...line, stroke: OWN, className: "own" }),
    Plot.dot(alone, { ...line, fill: OWN, r: 2.5 }),
    Plot.dot(broken, { x: "step", frameAnchor: "top", symbol: "times", stroke: BAD, r: 4.5, strokeWidth: 2, className: "nonfinite" }),
    Plot.tip(points, Plot.pointerX({ x: "step", frameAnchor: "top", title })),
  ];
}

function partingMarks({ partedAt, steps }) {
  if (partedAt === null) return [];
  const side = partedAt < steps / 2 ? { dx: 4, textAnchor: "start" } : { dx: -4, textAnchor: "end" };
  return [
    Plot.ruleX([partedAt], { stroke: TONES.degraded, strokeWidth: 1.5, className: "parted" }),
    Plot.text([`parts at step ${partedAt.toLocaleString("en")}`], { x: partedAt, frameAnchor: "top", dy: -9, fill: TONES.degraded, fontWeight: 700, ...side }),
  ];
}

const twinLine = (points) => Plot.line(points, { x: "step", y: (point) => orGap(point.value), stroke: "#1c2330", strokeWidth: 1, strokeDasharray: "3 3", className: "twin" });

function lossChart({ curves, spikes = [] }, twin, width) {
  const { loss, tolerance, steps } = curves, theirs = trendOf(twin?.curves?.loss).filter(isFinitePoint);
  const band = Number.isFinite(tolerance) ? theirs : [];
  const y = valueAxis([...pointsOf(loss), ...theirs].map((point) => point.value), "loss");
  const lower = (point) => Math.max(point.value - tolerance, y.type ? y.domain[0] : -Infinity);
  if (!y.type && band.length) {
    y.domain = d3.extent([...y.domain, d3.min(band, lower), d3.max(band, (point) => point.value + tolerance)]);
  }
  const twinAtSteps = unpacked(loss.twin ?? "");
  const title = (point, index) => stepAndValue(point) + (index < twinAtSteps.length ? `\ntwin: ${number(twinAtSteps[index])}` : "");
  return Plot.plot({
    ...FRAME, width, height: 178, y,
    x: stepAxis(Math.max(steps, twin?.curves?.steps ?? 0) - 1, width),
    marks: [
      Plot.areaY(band, { x: "step", y1: lower, y2: (point) => point.value + tolerance, fill: TWIN, fillOpacity: 0.25, className: "band" }),
      partingMarks(curves),
      curveMarks(loss, title),
      twinLine(theirs),
      Plot.text(spikes, { x: "step", text: () => "▾", frameAnchor: "top", dy: -6, fontSize: 16, fill: TONES.degraded, className: "spiked" }),
    ],
  });
}

// Most gaps are too small to see beside the loss itself.
function gapChart(curves, width) {
  const { gap, tolerance, steps, window } = curves;
  const [low, high] = d3.extent([-tolerance, tolerance, ...pointsOf(gap).map((point) => orGap(point.value))]);
  const spiked = high - low > 100 * tolerance;
  const scale = spiked ? { type: "symlog", constant: tolerance, ticks: [0, high > -low ? high : low] } : { ticks: 3 };
  return Plot.plot({
    ...FRAME, width, height: 123, x: stepAxis(steps - 1, width),
    y: { label: "gap", labelArrow: false, domain: [low, high], tickFormat: (value) => number(+value.toPrecision(2)), inset: 6, ...scale },
    marks: [
      Plot.rectX([0], { x1: steps - window, x2: steps - 1, fill: OWN, fillOpacity: 0.08 }),
      Plot.rectY([0], { y1: -tolerance, y2: tolerance, fill: TWIN, fillOpacity: 0.18 }),
      Plot.ruleY([0], { stroke: "#1c2330", strokeDasharray: "3 3" }),
      partingMarks(curves),
      curveMarks(gap),
    ],
  });
}

function lostChart({ lost, steps }, width) {
  const points = pointsOf(lost), share = d3.format(".1~%");
  const title = (point) => `step ${point.step.toLocaleString("en")}: ${share(point.value)} lost`;
  return Plot.plot({
    ...FRAME, width, height: 123, x: stepAxis(steps - 1, width),
    y: { label: "lost", labelArrow: false, grid: true, domain: d3.extent([0, 1, ...points.map((point) => orGap(point.value))]), ticks: [0, 0.5, 1], tickFormat: share },
    marks: [Plot.dot(points.length <= 60 ? points : [], { x: "step", y: "value", fill: OWN, r: 2, className: "probes" }), curveMarks(lost, title)],
  });
}

function stepChart(curve, width, label, powersOfTwo = false) {
  const points = pointsOf(curve), values = points.map((point) => point.value);
  const [low, high] = d3.extent(values, Math.log2);
  const ticks = d3.ticks(low - 1, high + 1, 3).filter(Number.isInteger).map((power) => 2 ** power);
  const y = powersOfTwo
    ? { label, labelArrow: false, grid: true, type: "log", domain: [2 ** (low - 1), 2 ** (high + 1)], ticks, tickFormat: number }
    : valueAxis(values, label);
  return Plot.plot({ ...FRAME, width, height: 123, x: stepAxis(points.at(-1).step, width), y, marks: curveMarks(curve) });
}

function layersOf(trial) {
  const numbers = unpacked(trial.layers.rows);
  return d3.range(numbers.length / 6).map((index) => {
    const [module, otherFormat, activation, twin, rms, largest] = numbers.subarray(6 * index, 6 * index + 6);
    return { index, name: data.modules[module], otherFormat, activation, twin, rms, largest };
  });
}

// Runs of modules in one block, such as encoder.layers.3, which stripe and label the axis.
function blocksOf(layers) {
  const blocks = [];
  for (const { index, name } of layers) {
    const block = name.match(/^.*?\.\d+(?=\.|$)/)?.[0] ?? name.split(".")[0];
    if (blocks.at(-1)?.name !== block) blocks.push({ name: block, start: index - 0.5 });
    blocks.at(-1).end = index + 0.5;
  }
  return blocks;
}

function shortenings(name) {
  const parts = name.split(".");
  return [name, ...(parts.length > 2 ? [parts.slice(-3).join("."), `${parts.at(-3)} ${parts.at(-1)}`] : []), parts.slice(-2).join("."), parts.at(-1), ""];
}

// Only fp16's limits are near enough to share an axis with real values. Others are drawn once values approach them.
function rangeChart(trial, layers, { values, marks, title, width, bothLimits }) {
  const format = data.formats[trial.precision], half = data.formats["fp16-mixed"];
  const finite = values.filter((value) => value > 0 && Number.isFinite(value));
  const near = format.label === "fp16" || d3.max(finite) > 1e30 || d3.min(finite) < 1e-30;
  const { label, largest, smallest } = near ? format : half;
  const note = near ? "" : ", for comparison";
  const limits = [
    { value: largest, text: `${label} overflows above ${number(largest)}${note}` },
    { value: smallest, text: `${label} flushes to zero below ${number(smallest)}${note}` },
  ].slice(0, bothLimits || d3.min(finite) < 1e3 * smallest ? 2 : 1);
  const [low, high] = d3.extent([...finite, ...limits.map((limit) => limit.value)]);
  const margin = Math.max((high / low) ** 0.12, 2);
  const blocks = blocksOf(layers), fits = (block) => ((block.end - block.start) / layers.length) * (width - 68) / 7;
  const shortName = (block) => shortenings(block.name).find((name) => name.length <= fits(block));
  const faulty = layers.filter((layer) => trial.fault?.module && layer.name === trial.fault.module);
  // A limit's label keeps to the wider side of the fault.
  const share = faulty.length ? (faulty[0].index + 0.5) / layers.length : 1;
  const room = (Math.max(share, 1 - share) * (width - 68) - 12) / 12.5;
  const side = { lineWidth: room, ...(share < 0.5 ? { frameAnchor: "right", dx: -2 } : { frameAnchor: "left", dx: 2 }) };
  const tone = near ? BAD : TWIN;
  return Plot.plot({
    ...FRAME, width, height: 190, marginTop: 32, marginBottom: 32,
    x: { axis: null, domain: [-0.5, layers.length - 0.5] },
    y: { label: "absolute value", labelArrow: false, tickFormat: number, ...decades(low / margin, high * margin) },
    marks: [
      Plot.rectX(blocks.filter((_, index) => index % 2), { x1: "start", x2: "end", fill: TWIN, fillOpacity: 0.07 }),
      Plot.text(blocks, { x: (block) => (block.start + block.end) / 2, text: shortName, frameAnchor: "bottom", dy: 14, fill: TWIN }),
      Plot.text(["modules, in the order in which they ran"], { frameAnchor: "bottom", dy: 28 }),
      Plot.ruleY(limits, { y: "value", stroke: tone, strokeDasharray: near ? null : "2 3" }),
      Plot.ruleX(faulty, { x: "index", stroke: BAD, strokeWidth: 9, strokeOpacity: 0.18 }),
      limits.map(({ value, text }) => Plot.text([text], { y: value, dy: -5, lineAnchor: "bottom", ...side, fill: tone })),
      marks,
      faulty.map(({ index, name }) => Plot.text([`fault: ${name}`], {
        x: index, frameAnchor: "top", dy: -13, fill: BAD, fontWeight: 700,
        textAnchor: ["start", "middle", "end"][Math.floor((3 * index) / layers.length)],
      })),
      Plot.tip(layers, Plot.pointerX({ x: "index", frameAnchor: "middle", lineWidth: 40, title: (layer) => `${layer.name || "the model"}\n${title(layer)}` })),
    ],
  });
}

const measuredOr = (value) => (Number.isNaN(value) ? "none" : number(value));

function activationChart(trial, layers, width) {
  const r = layers.length > 120 ? 1.6 : 2.4;
  return rangeChart(trial, layers, {
    width,
    values: layers.flatMap((layer) => [layer.activation, layer.twin]),
    title: (layer) => `largest finite: ${measuredOr(layer.activation)}${layer.otherFormat ? " (in another format)" : ""}\nin the twin: ${measuredOr(layer.twin)}`,
    marks: [
      Plot.dot(layers, { x: "index", y: (layer) => orGap(layer.twin), r: r + 1.4, stroke: TWIN, strokeWidth: 0.8 }),
      Plot.dot(layers, { x: "index", y: (layer) => orGap(layer.activation), r, fill: OWN, symbol: (layer) => (layer.otherFormat ? "triangle" : "circle") }),
    ],
  });
}

// The format sees gradients after the loss scale has multiplied them.
function gradientChart(trial, layers, scale, width) {
  const [low, high] = [(layer) => orGap(layer.rms * scale), (layer) => orGap(layer.largest * scale)];
  return rangeChart(trial, layers, {
    width,
    bothLimits: true,
    values: layers.flatMap((layer) => [low(layer), high(layer)]),
    title: (layer) => `RMS: ${measuredOr(low(layer))}\nlargest: ${measuredOr(high(layer))}`,
    marks: [Plot.ruleX(layers, { x: "index", y1: low, y2: high, stroke: (layer) => (layer.otherFormat ? "#a9b1be" : OWN), strokeWidth: 2.5, strokeLinecap: "round" })],
  });
}

function tradeoffChart({ points, perRow }, width, isRecommended, open) {
  const bytes = (value) => `${d3.format(".3~s")(value)}B`, seconds = (value) => `${d3.format(".3~s")(value)}s`;
  const axis = (key, tickFormat) => {
    const [low, high] = d3.extent(points, (point) => point[key]);
    const margin = Math.max(0.2 * (high - low), 0.1 * high);
    const spread = high > 30 * low ? decades(low, high) : { domain: [Math.max(low - margin, 0), high + margin], ticks: 4 };
    return { ...spread, tickFormat, grid: true, labelArrow: false };
  };
  const { gpu, timeLabel } = document.body.dataset, inHours = points.every((point) => point.gpu_hours);
  const time = gpu ? `Predicted step time on ${gpu}` : timeLabel;
  const [key, cost] = inHours ? ["gpu_hours", (value) => `${d3.format(",.3~r")(value)} h`] : ["seconds", seconds];
  const at = { x: key, y: "peak_bytes" }, front = points.filter((point) => point.on_front);
  const state = (point) => (point.verdict === "stable" && point.has_outlook ? "outlook" : point.verdict);
  const linked = { ...at, href: (point) => `#${point.id}` };
  const chosen = points.filter((point) => isRecommended(point.id));
  const lengths = [...new Set(points.map((point) => point.run_steps?.toLocaleString("en")))];
  const label = inHours ? `Predicted GPU-hours on ${gpu}, for ${lengths.join(" or ")} steps` : perRow ? `${time}; all devices, per row` : time;
  const frame = {
    ...FRAME, width, height: 225, marginTop: 24, marginBottom: 36,
    x: { ...axis(key, cost), label },
    y: { ...axis("peak_bytes", bytes), label: "Peak memory" },
  };
  const [x, y] = [Plot.scale({ x: { ...frame.x, range: [56, width - 12] } }), Plot.scale({ y: { ...frame.y, range: [189, 24] } })];
  const labels = spacedLabels([...chosen, ...front, ...(points.length <= 16 ? points : [])], points, (point) => x.apply(point[key]), y.apply, width);
  const chart = Plot.plot({
    ...frame,
    marks: [
      Plot.line(front, { ...at, z: "variant", stroke: GOOD, strokeOpacity: 0.35, strokeWidth: 2, curve: "step-after", className: "front" }),
      Plot.text(points.filter((point) => state(point) !== "stable"), {
        ...linked, fontSize: 13, fontWeight: 700,
        text: (point) => data.signs[state(point)],
        fill: (point) => TONES[state(point)] ?? TWIN,
      }),
      Plot.dot(points.filter((point) => state(point) === "stable"), { ...linked, r: 3.5, stroke: GOOD, strokeOpacity: points.length > 16 ? 0.4 : 1, fill: "white" }),
      Plot.dot(front, { ...linked, r: 4.5, fill: GOOD }),
      Plot.text(chosen, { ...linked, text: () => "★", fontSize: 22, fill: GOOD, ...HALO }),
      labels.map(({ point, side }) => Plot.text([point], { ...at, text: "label", dx: 12 * side, textAnchor: side > 0 ? "start" : "end", pointerEvents: "none", fill: "#1c2330", ...HALO })),
      Plot.tip(points, Plot.pointer({ ...at, pointerEvents: "none", title: (point) => `${point.label}: ${point.verdict}${point.has_outlook ? ", with an outlook" : ""}\n${bytes(point.peak_bytes)}, ${cost(point[key])}` })),
    ],
  });
  // The matrix offers the same trials to a keyboard, without a stop at every point.
  for (const link of chart.querySelectorAll("a")) {
    const href = link.href.baseVal;
    link.setAttribute("href", href);
    link.setAttribute("tabindex", "-1");
    link.setAttribute("aria-label", data.trials[href.slice(1)].title);
  }
  // Points overlap, so a click opens the one in the tooltip. Plot's own would only pin the tooltip.
  chart.addEventListener("pointerdown", (event) => event.pointerType === "mouse" && event.stopImmediatePropagation(), true);
  chart.addEventListener("click", (event) => {
    if (!chart.value || event.ctrlKey || event.metaKey || event.shiftKey) return;
    const { id } = chart.value;
    event.preventDefault();
    event.stopPropagation();
    chart.dispatchEvent(new PointerEvent("pointerleave", { pointerType: "mouse" }));
    open(id);
  });
  return chart;
}

// In order of importance, each label takes a free side of its point, or is left to the tooltip.
function spacedLabels(wanted, points, x, y, width) {
  const taken = points.map((point) => ({ from: x(point) - 5, to: x(point) + 5, top: y(point.peak_bytes) }));
  const placed = [];
  for (const point of new Set(wanted)) {
    const [centre, top, length] = [x(point), y(point.peak_bytes), 6.2 * point.label.length];
    const free = [{ side: -1, from: centre - 12 - length }, { side: 1, from: centre + 12 }]
      .map((box) => ({ ...box, point, top, to: box.from + length }))
      .find((box) => box.from > 56 && box.to < width && !taken.some((other) => Math.abs(other.top - top) < 11 && other.from < box.to && box.from < other.to));
    if (free) {
      taken.push(free);
      placed.push(free);
    }
  }
  return placed;
}
