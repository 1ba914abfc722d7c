// A leak, as a grid of which inputs change which outputs.

const REACHES = {
  ".": { label: "does not reach it", fill: "#e9ebf0" },
  o: { label: "reaches it", fill: "#9dbbe6" },
  x: { label: "reaches it, and must not", fill: BAD },
};

function reachChart({ unit, places, cells }) {
  const squares = cells.flatMap((line, output) => [...line].map((letter, input) => ({ input, output, ...REACHES[letter] })));
  const side = Math.min(22, Math.floor(340 / places.length)), indices = d3.range(places.length);
  const place = (index) => places[index].toLocaleString("en");
  const every = Math.ceil((6.5 * place(places.length - 1).length + 8) / side);
  const axis = (what) => ({
    domain: indices, ticks: indices.filter((index) => index % every === 0), tickFormat: place, tickSize: 3, padding: 0,
    label: `${what} ${unit}`, labelAnchor: "center", labelArrow: false,
  });
  // Where places are left out, a line says so, unless that is so all along.
  const skips = indices.filter((index) => index && places[index] !== places[index - 1] + 1);
  const marked = skips.length <= places.length / 4 ? skips : [];
  const at = { x: "input", y: "output" }, size = side * places.length, ink = { stroke: "#1c2330", strokeDasharray: "2 2" };
  const chart = Plot.plot({
    style: FRAME.style, marginLeft: 56, marginTop: 6, marginRight: 10, marginBottom: 34, width: size + 66, height: size + 40,
    x: axis("input"), y: axis("output"),
    marks: [
      Plot.cell(squares, { ...at, fill: "fill", inset: 0.5 }),
      Plot.dot(squares.filter(({ fill }) => fill === BAD), { ...at, symbol: "times", r: side / 4, stroke: "white", strokeWidth: 1, className: "forbidden" }),
      Plot.ruleX(marked, { x: (index) => index, dx: -side / 2, ...ink }),
      Plot.ruleY(marked, { y: (index) => index, dy: -side / 2, ...ink }),
      Plot.tip(squares, Plot.pointer({ ...at, title: ({ input, output, label }) => `output ${unit} ${place(output)}\ninput ${unit} ${place(input)} ${label}` })),
    ],
  });
  const key = ({ label, fill }) => element("span", {}, element("i", { style: `background: ${fill}` }, fill === BAD && "✕"), label);
  return [chart, element("figcaption", {},
    element("small", {}, `For each output ${unit}, an input ${unit} that`),
    element("small", { class: "legend" }, Object.values(REACHES).map(key)),
    skips.length > 0 && element("small", {}, `Only some ${unit}s are shown.`, marked.length > 0 && " A dashed line stands for those between."))];
}
