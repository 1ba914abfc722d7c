// The page's data, and the one way that elements are made: strings become text, never markup.

const data = JSON.parse(document.getElementById("data").textContent);

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) made.setAttribute(name, value);
  }
  made.append(...children.flat().filter(Boolean));
  return made;
}

function verdictLabel(verdict, text = verdict) {
  return element("span", { class: `verdict ${verdict}` }, element("b", {}, data.signs[verdict]), ` ${text}`);
}

function copyable(text) {
  const button = element("button", { "data-copy": "" }, "Copy");
  return element("span", { class: "copyable" }, element("code", {}, text), button);
}

function unpacked(base64) {
  return new Float32Array(Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)).buffer);
}

function captioned(title, notes, chart) {
  return element("div", {}, element("h3", {}, title), element("small", {}, notes.filter(Boolean).join(" · ")), chart);
}

// A chart is drawn when it scrolls into view, as a page may have hundreds.
function drawWhenNear(holder, made) {
  const observer = new IntersectionObserver((entries) => entries.some((entry) => entry.isIntersecting) && draw(), { rootMargin: "2000px" });
  const draw = () => {
    observer.disconnect();
    removeEventListener("beforeprint", draw);
    holder.append(...made().filter(Boolean));
  };
  addEventListener("beforeprint", draw);
  observer.observe(holder);
}
