import type { Child } from "./dom.js";

export function takesDrops<Target extends HTMLElement>(
  element: Target,
  take: (files: File[], dataTransfer: DataTransfer) => unknown,
): Target;
export function filePicker(
  tag: string,
  content: Child,
  take: (files: File[]) => unknown,
  attributes?: Record<string, unknown>,
): HTMLLabelElement;
export function fileSize(bytes: number): string;
