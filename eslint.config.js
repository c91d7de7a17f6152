import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import globals from "globals";
import tsconfig from "./tsconfig.json" with { type: "json" };

// ESLint and TypeScript check the same files: every module of the page that tsconfig.json does not exclude.
export default defineConfig([
  { ignores: [...tsconfig.exclude, ".venv*/", "benchmarks/work/", "index_data/", "tests/"] },
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: { eqeqeq: ["error", "smart"], "no-shadow": "error", "prefer-const": "error" },
  },
]);
