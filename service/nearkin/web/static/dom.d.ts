export type Child = Node | string | false | null | undefined | Child[];
type ElementOf<Tag> = Tag extends `${infer Name}.${string}`
  ? ElementOf<Name>
  : HTMLElementTagNameMap[Tag & keyof HTMLElementTagNameMap];
type Attributes = Record<string, unknown> | null;

export function h<Tag extends string>(
  tag: Tag,
  attributes?: Attributes,
  ...children: Child[]
): ElementOf<Tag>;
export function fill<Parent extends Element>(element: Parent, ...children: Child[]): Parent;
export function counted(count: number, one: string, many?: string): string;
export function withCode(text: string): Child[];
export function field(name: string, control: HTMLElement, attributes?: Attributes): HTMLLabelElement;
export function button(text: string, onclick: () => unknown, tag?: string): HTMLButtonElement;
export function choice(options: [string, string][], value: string | null): HTMLSelectElement;
export function notice(title: string, ...more: Child[]): HTMLDivElement;
export function setText(input: HTMLInputElement, text: string | undefined): void;
