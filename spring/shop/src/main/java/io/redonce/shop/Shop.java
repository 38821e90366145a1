package io.redonce.shop;

import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.cache.annotation.EnableCaching;

/** A plain Spring Boot application. All that it has of redonce is one line of its pom.xml. */
@SpringBootApplication
@EnableCaching
public class Shop {}
