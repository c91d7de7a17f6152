export function perCent(fraction: number): string;
export function signed(difference: number): HTMLSpanElement;
