// Converts a tool's input schema, which may be malformed, to a list of parameters.

import { h } from "./dom.js";
import { renderTable } from "./components.js";

export const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

const toArray = (value) => (Array.isArray(value) ? value : []);

/** Resolves a local `$ref`, and unwraps a nullable `anyOf` or `oneOf`. */
function resolveSchema(schema, root, depth = 0) {
  if (!isObject(schema) || depth > 8) return {};
  const { $ref, anyOf, oneOf, ...siblings } = schema;
  const choices = toArray(anyOf ?? oneOf).filter((choice) => choice?.type !== "null");
  const target = typeof $ref === "string" && $ref.startsWith("#/")
    ? $ref.slice(2).split("/").reduce((node, key) => node?.[key], root)
    : choices.length === 1 && choices[0];
  return target ? { ...resolveSchema(target, root, depth + 1), ...siblings } : siblings;
}

function getType({ type }) {
  const types = [type].flat().filter((name) => typeof name === "string" && name !== "null");
  return types.length === 1 ? types[0] : "JSON";
}

export function getParameters(root) {
  return Object.entries(isObject(root.properties) ? root.properties : {}).map(([name, propertySchema]) => {
    const schema = resolveSchema(propertySchema, root);
    const type = getType(schema);
    return {
      name,
      type,
      required: toArray(root.required).includes(name),
      description: typeof schema.description === "string" ? schema.description : "",
      choices: type === "boolean" ? [true, false] : toArray(schema.enum),
      defaultText: schema.default == null ? "" : JSON.stringify(schema.default),
    };
  });
}

export const renderRawSchema = (schema) =>
  h("details", {}, h("summary", {}, "Input schema"), h("pre", {}, JSON.stringify(schema, null, 2)));

export function renderParameterTable(schema) {
  const rows = getParameters(schema).map(({ name, type, required, description, defaultText }) => [
    h("span", { class: "name" }, name),
    h("span", { class: "muted name" }, required ? `${type}, required` : type),
    [description, defaultText && h("span", { class: "muted" }, ` Default: ${defaultText}`)],
  ]);
  return rows.length > 0 && renderTable(["Name", "Type", "Description"], rows);
}
