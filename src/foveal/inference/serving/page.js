// Shows an answer by the shape of its fields, so that it needs to know no task.
// Text goes in only through textContent and append, never as HTML.
"use strict";

const [picker, sentence, status, result, figure, facts, raw] = [
  "file", "text", "status", "result", "figure", "facts", "json",
].map((id) => document.getElementById(id));
let image, pending;

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

const percent = (share) => `${(100 * share).toFixed(1)}%`;
const abridge = (_, value) =>
  typeof value === "string" && value.startsWith("data:image/") ? `${value.slice(0, 40)}…` : value;

function text(value) {
  if (typeof value !== "number") {
    return typeof value === "string" ? abridge("", value) : JSON.stringify(value, abridge);
  }
  const digits = Math.abs(value) < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 1 };
  return value.toLocaleString("en", digits);
}

function row(name, value, { share, color } = {}) {
  const line = make("li", "", make("bdi", "name", name), make("bdi", "value", value));
  if (share !== undefined) {
    const bar = make("div", "share");
    Object.assign(bar.style, { width: percent(share), background: color ?? "" });
    line.append(make("div", "track", bar));
  }
  return line;
}

function boxRows({ boxes, labels, confidences }, { width, height }) {
  const kinds = [...new Set(labels)].sort();
  return boxes.map(([x0, y0, x1, y1], n) => {
    const color = `hsl(${210 + 137.5 * kinds.indexOf(labels[n])} 85% 62%)`;
    const box = make("div", y0 / height < 0.05 ? "box high" : "box", make("bdi", "", labels[n]));
    Object.assign(box.style, {
      color,
      zIndex: boxes.length - n,
      left: `${(100 * x0) / width}%`,
      top: `${(100 * y0) / height}%`,
      width: `${(100 * (x1 - x0)) / width}%`,
      height: `${(100 * (y1 - y0)) / height}%`,
    });
    box.firstChild.style.background = color;
    figure.append(box);
    return row(labels[n], percent(confidences[n]), { share: confidences[n], color });
  });
}

function show(answer) {
  const { preview, unfamiliar, ...fields } = answer;
  const rows = [];
  let headline = "";
  const take = (...names) => {
    const hasAll = names.every((name) => fields[name] != null);
    if (hasAll) names.forEach((name) => delete fields[name]);
    return hasAll;
  };
  figure.replaceChildren(Object.assign(new Image(), { src: preview.image, alt: image.name }));
  figure.style.setProperty("--ratio", preview.width / preview.height);

  if (take("label", "confidence")) {
    headline = `${answer.label === "" ? "No label" : answer.label} · ${percent(answer.confidence)}`;
  }
  if (Array.isArray(fields.top) && take("top")) {
    rows.push(...answer.top.map(({ label, confidence }) => row(label, percent(confidence), { share: confidence })));
  }
  if (take("values", "intervals")) {
    const values = Object.entries(answer.values);
    if (values.length === 1) headline = text(values[0][1]);
    for (const [name, value] of values) {
      const ends = Object.hasOwn(answer.intervals, name) && answer.intervals[name];
      rows.push(row(name, text(value) + (ends ? ` (90% interval: ${ends.map(text).join(" to ")})` : "")));
    }
  }
  if (take("boxes", "labels", "confidences")) {
    headline = `${answer.boxes.length || "No"} object${answer.boxes.length === 1 ? "" : "s"}`;
    rows.push(...boxRows(answer, preview));
  }
  if (Array.isArray(fields.classes) && take("mask", "classes")) {
    for (const { label, color, pixels } of answer.classes) {
      const share = pixels / (preview.width * preview.height);
      rows.push(row(label, percent(share), { share, color }));
    }
  }
  if (sentence && take("text")) headline = answer.text;
  take("mask"); // The preview shows these two.
  take("picture");
  rows.push(...Object.entries(fields).map(([name, value]) => row(name, text(value))));

  facts.replaceChildren(
    ...(headline ? [make("h2", "", make("bdi", "", headline))] : []),
    ...(unfamiliar ? [make("p", "warning", "This image is unlike the training images.")] : []),
    make("ul", "", ...rows),
  );
  raw.textContent = JSON.stringify({ ...answer, preview: undefined }, abridge, 2);
  result.hidden = false;
}

function tell(message, isError = false) {
  status.textContent = message;
  status.className = isError ? "warning" : "faint";
}

async function ask(file) {
  if (!file) return tell("Choose an image file first.", true);
  image = file;
  pending?.abort();
  result.hidden = true;
  if (sentence && !sentence.value.trim()) {
    sentence.focus();
    return tell(`Now say what to find in ${file.name}.`);
  }
  const body = new FormData();
  body.append("file", file);
  body.append("preview", "true");
  if (sentence) body.append("text", sentence.value);
  tell(`Looking at ${file.name}…`);
  const { signal } = (pending = new AbortController());
  let response, answer;
  try {
    response = await fetch("predict", { method: "POST", body, signal });
    answer = await response.json();
  } catch {
    if (!signal.aborted) tell(`${file.name} could not be sent. Is the server still running?`, true);
    return;
  }
  if (!response.ok) return tell(answer.detail, true);
  show(answer);
  tell(file.name);
}

picker.addEventListener("change", () => {
  if (picker.files.length) ask(picker.files[0]);
  picker.value = ""; // Or choosing the same file again would do nothing.
});
document.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  ask(image);
});
addEventListener("paste", (event) => {
  if (event.clipboardData.files.length) {
    event.preventDefault();
    ask(event.clipboardData.files[0]);
  }
});
for (const kind of ["dragover", "dragleave", "drop"]) {
  addEventListener(kind, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop") ask(event.dataTransfer.files[0]);
  });
}
