// Edits a call's arguments, as a form or as JSON. Numbers are preserved exactly as typed.

import { setChildren, h } from "./dom.js";
import { isObject, getParameters } from "./schema.js";

const JSON_PLACEHOLDERS = new Map([["array", "[ … ]"], ["object", "{ … }"]]);
// Disables autocomplete and autocorrect in the browser and in mobile keyboards.
const VERBATIM_INPUT = { autocomplete: "off", autocapitalize: "off", autocorrect: "off", spellcheck: "false" };

/** Parses numbers as raw JSON, which `JSON.stringify` writes back unchanged. */
const parseVerbatim = (text) =>
  JSON.parse(text, (_, value, context) =>
    context && typeof value === "number" ? JSON.rawJSON(context.source) : value);

function validateJson(text, control, message, isValid = () => true) {
  try {
    if (isValid(JSON.parse(text))) return text;
  } catch {
    // Malformed JSON throws the same `message` as a value of the wrong type.
  }
  control.focus();
  throw new Error(message);
}

function createControl({ type, choices, defaultText, required }, attributes) {
  const placeholder = defaultText ? `Default: ${defaultText}` : JSON_PLACEHOLDERS.get(type);
  if (choices.length) {
    return h("select", attributes,
      h("option", { value: "" }, placeholder ?? (required ? "Choose" : "Not set")),
      choices.map((choice) => {
        const value = JSON.stringify(choice);
        return h("option", { value }, typeof choice === "string" ? choice : value);
      }));
  }
  const isNumber = type === "integer" || type === "number";
  return h(isNumber ? "input" : "textarea", {
    ...attributes, placeholder, rows: !isNumber && 1, enterkeyhint: "go", ...VERBATIM_INPUT,
  });
}

function createField(parameter, index) {
  const { name, type, required, description, choices } = parameter;
  const id = `argument-${index}`;
  const control = createControl(parameter, { id, "aria-describedby": `${id}-about`, "aria-required": `${required}` });
  const isText = type === "string" && !choices.length;
  const expectedType = type === "integer" || type === "number" ? "a number" : 'JSON, such as ["a", 1] or "text"';
  return {
    name,
    node: h("div", { class: "field" },
      h("div", {}, h("label", { for: id, class: "name" }, name),
        h("span", { class: "muted small" }, required ? ` ${type}, required` : ` ${type}`)),
      control,
      h("div", { id: `${id}-about`, class: "muted small" }, description)),
    /** Returns the value as JSON, or an empty string if the field is empty. */
    readValue() {
      if (isText) return control.value && JSON.stringify(control.value);
      return control.value.trim() && validateJson(control.value, control, `${name} must be ${expectedType}.`);
    },
    /** Sets the field, and returns whether it represents `value` exactly. */
    writeValue(value) {
      const text = JSON.stringify(value) ?? "";
      control.value = isText && typeof value === "string" ? value : text;
      return this.readValue() === text;
    },
  };
}

export function createArgumentsEditor(schema, examples) {
  const fields = getParameters(schema).map(createField);
  const form = h("div", { class: "stack" }, fields.length
    ? fields.map((field) => field.node)
    : h("p", { class: "muted" }, "This tool declares no parameters."));
  const json = h("textarea", { class: "json", "aria-label": "Arguments as JSON", hidden: true, ...VERBATIM_INPUT });
  const errorMessage = h("span", { class: "danger small", role: "status" });
  const createButton = (text, action) => h("button", { type: "button", class: "secondary", onclick() {
    try {
      setChildren(errorMessage);
      action();
    } catch (error) {
      setChildren(errorMessage, error.message);
    }
  } }, text);
  const toggleButton = createButton("Edit as JSON", () => (json.hidden ? showJson(readArguments()) : showForm(readArguments())));

  function readArguments() {
    if (!json.hidden) return validateJson(json.value, json, "The arguments must be a JSON object.", isObject);
    const entries = fields.map((field) => [field.name, field.readValue()]).filter(([, text]) => text);
    return `{${entries.map(([name, text]) => `\n  ${JSON.stringify(name)}: ${text}`).join(",")}\n}`;
  }

  function setMode(asJson) {
    [json.hidden, form.hidden] = [!asJson, asJson];
    toggleButton.textContent = asJson ? "Edit as a form" : "Edit as JSON";
  }

  function showJson(text) {
    json.value = text;
    setMode(true);
  }

  function showForm(text) {
    const values = new Map(Object.entries(parseVerbatim(text)));
    const isRepresentable = fields.map((field) => field.writeValue(values.get(field.name))).every(Boolean);
    if (isRepresentable && [...values.keys()].every((key) => fields.some((field) => field.name === key))) {
      return setMode(false);
    }
    showJson(text);
    setChildren(errorMessage, "The form cannot represent these arguments.");
  }

  const example = [examples].flat().find(isObject);
  const buttons = [
    example && createButton("Use the example", () => showForm(JSON.stringify(example, null, 2))),
    toggleButton,
  ];
  return { readArguments, buttons, node: h("div", {}, form, json, errorMessage) };
}
