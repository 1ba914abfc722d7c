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
