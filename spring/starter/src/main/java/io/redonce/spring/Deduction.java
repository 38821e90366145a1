package io.redonce.spring;

import java.util.Map;

/**
 * The answer to {@link Redonce#deduct}.
 *
 * @param deducted whether every amount was taken; otherwise none was
 * @param stock by key: what was left just afterwards, or what there was if that was too little
 */
public record Deduction(boolean deducted, Map<String, Long> stock) {}
