type Changes = Record<string, string | string[] | null>;

export const NO_QUERY: Changes;
export function go(changes: Changes): void;
