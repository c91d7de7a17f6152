// Uses the generated client as a shop would. Arguments: the server's URL, a key and an image file.

import { readFileSync } from "node:fs";
import { createGallery, putItems, search, searchImage, type Filter } from "./client/index.js";
import { client } from "./client/client.gen.js";

const [baseUrl, key, imagePath] = process.argv.slice(2);
client.setConfig({ baseUrl, auth: key, throwOnError: true });

// @ts-expect-error: there is no such operator.
const unknownOperator: Filter = { price: { below: 3 } };
// @ts-expect-error: `in` takes a list.
const scalarOperand: Filter = { size: { in: "M" } };

await createGallery({ path: { name: "products" }, body: { dimension: 2 } });
const query = { gallery: "products" };
const items = [
  { id: "in-stock", vector: [1, 1], metadata: { price: 10, variants: [{ size: "M", stock: 2 }] } },
  { id: "sold-out", vector: [1, 0], metadata: { price: 10, variants: [{ size: "M", stock: 0 }] } },
  { id: "expensive", vector: [1, 0], metadata: { price: 90, variants: [{ size: "M", stock: 5 }] } },
];
await putItems({ query, body: { items } });

const filter: Filter = {
  and: [{ variants: { elem_match: { size: "M", stock: { gt: 0 } } } }, { not: { price: { gte: 50 } } }],
};
const byVector = await search({ query, body: { vector: [1, 0], filter, rerank: { method: "none" } } });
const byImage = await searchImage({
  query: { gallery: "photos" },
  body: { image: new Blob([readFileSync(imagePath)]), box: [32, 0, 64, 32], options: { k: 3 } },
});
console.log(JSON.stringify([byVector, byImage].map(({ data }) => data?.hits.map((hit) => hit.id))));
